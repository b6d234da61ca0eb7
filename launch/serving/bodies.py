"""The bodies of requests, and their parsing at a cost that a bad one cannot raise."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, Field, FiniteFloat, StrictInt, StrictStr, ValidationError
from starlette.requests import ClientDisconnect

from launch.config.serving import ServeConfig

MOST_NEIGHBORS = 1000
_INLINE_BYTES = 1 << 14
"""A body up to this size is parsed in less time than it takes to hand it to a thread."""
_OTHER_VALUES = 16
"""Room for a body's keys and options, beside its ids or vectors."""
_VALUES_PER_NODE = 400
_VALUES_PER_EDGE = 16
"""Room for the strings and lists of a new node or edge, on average, in a request that has the most of them."""

# Without fail_fast, pydantic builds an error for every bad item. Measuring a string also refuses broken Unicode.
Id = StrictInt | Annotated[StrictStr, Field(max_length=1 << 21)]
Ids = Annotated[list[Id], Field(fail_fast=True)]
Vectors = Annotated[list[Annotated[list[FiniteFloat], Field(fail_fast=True)]], Field(fail_fast=True)]
Body = TypeVar("Body", bound=BaseModel)


class NewRow(BaseModel, extra="allow"):
    columns: dict[str, Any] = Field(default={}, description="Any raw columns whose names are keys of this object")

    def list_columns(self) -> dict[str, Any]:
        return (self.model_extra or {}) | self.columns


class Node(NewRow):
    """A node that the store lacks. Its other keys are its raw columns, as in its table."""

    id: Id
    type: str | None = Field(default=None, description="By default, that of the request's ids")


class Edge(NewRow):
    """An edge that the store lacks. Its other keys are its raw columns, as in its table."""

    src: Id
    dst: Id
    relation: str | None = Field(default=None, description="Its name, where there are several")


class LiveBody(BaseModel, extra="forbid"):
    ids: Ids
    type: str | None = Field(default=None, description="The node type, where there are several")
    nodes: list[Node] = Field(default=[], fail_fast=True)
    edges: list[Edge] = Field(default=[], fail_fast=True)


class Lookup(LiveBody):
    pass


class Recommend(LiveBody):
    relation: str | None = Field(default=None, description="The relation to rank, where the run predicts several")
    k: int = Field(default=10, ge=1, le=MOST_NEIGHBORS)


class Search(BaseModel, extra="forbid"):
    ids: Ids | None = None
    vectors: Vectors | None = None
    type: str | None = Field(default=None, description="The type of the ids, where there are several")
    among: str | None = Field(default=None, description="The type to search; by default the same")
    k: int = Field(default=10, ge=1, le=MOST_NEIGHBORS)


def describe_body(model: type[BaseModel]) -> dict[str, Any]:
    """Returns the OpenAPI entry for a path whose body `BodyParser` reads."""
    schema = model.model_json_schema()
    for name, definition in schema.pop("$defs", {}).items():  # A reference would be looked up in the whole document.
        schema["properties"][f"{name.lower()}s"]["items"] = definition
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


class BodyParser:
    """FastAPI would make Python objects of a whole body, on the event loop, before it looked at any of them."""

    def __init__(self, config: ServeConfig) -> None:
        self._config = config
        # One thread, so that many large bodies take the memory of one, and the event loop gets its turn between them.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="parser")

    async def parse(self, request: Request, model: type[Body]) -> Body:
        """Reads a request's body as `model`, or raises the HTTP error that says why it is none."""
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type != "application/json" and not media_type.endswith("+json"):
            raise HTTPException(422, "the body must be JSON, sent as application/json")
        try:
            content = await request.body()
        except ClientDisconnect:
            raise HTTPException(408, "the body did not arrive") from None
        if len(content) <= _INLINE_BYTES:
            result = self._validate(content, model)
        else:
            result = await asyncio.get_running_loop().run_in_executor(self._thread, self._validate, content, model)
        if isinstance(result, HTTPException):
            raise result
        return result

    def _validate(self, content: bytes, model: type[Body]) -> Body | HTTPException:
        """Returns an error and does not raise it, since its traceback would keep all that was parsed alive."""
        config = self._config
        too_many = HTTPException(413, f"a request may have at most {config.max_ids:,} ids or vectors (serve.max_ids)")
        too_many_rows = HTTPException(
            413,
            f"a request may have at most {config.max_nodes:,} nodes (serve.max_nodes) "
            f"and {config.max_edges:,} edges (serve.max_edges)",
        )
        is_live = issubclass(model, LiveBody)
        limit = config.max_ids + _OTHER_VALUES
        if is_live and (b'"nodes"' in content or b'"edges"' in content):
            limit += _VALUES_PER_NODE * config.max_nodes + _VALUES_PER_EDGE * config.max_edges
            if _has_more_values(content, limit, count_numbers=False):
                return too_many_rows
        elif _has_more_values(content, limit, count_numbers=is_live):
            return too_many
        try:
            body = model.model_validate_json(content)
        except ValidationError as error:
            # A misspelt key also makes the right one missing, and that one's name is the greater help.
            problems = error.errors(include_url=False, include_context=False, include_input=False)
            first = min(problems, key=lambda problem: problem["type"] == "extra_forbidden")
            where = ".".join(map(str, ["body", *first["loc"]]))
            return HTTPException(422, f"{where:.200}: {first['msg']:.200}")
        if isinstance(body, LiveBody) and (len(body.nodes) > config.max_nodes or len(body.edges) > config.max_edges):
            return too_many_rows
        lengths = [len(getattr(body, name, None) or []) for name in ("ids", "vectors")]
        return too_many if max(lengths) > config.max_ids else body


def _has_more_values(content: bytes, limit: int, count_numbers: bool) -> bool:
    """Tells, without parsing, whether some JSON has over `limit` strings, or lists and objects, or perhaps items."""
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * limit:
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    if outside_strings.count(b"[") + outside_strings.count(b"{") > limit:
        return True
    return count_numbers and outside_strings.count(b",") > limit
