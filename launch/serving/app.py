"""The HTTP interface."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version as release
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Info, generate_latest
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp

from launch.config.serving import ServeConfig
from launch.inference.live.work import TooMuchWork
from launch.serving.bodies import BodyParser, LiveBody, Lookup, Recommend, Search, describe_body
from launch.serving.guard import HEALTH_PATH, Guard
from launch.serving.live import Answer, LiveService
from launch.serving.node_table import Id, NodeTable
from launch.serving.versions import Version, Versions
from partition.errors import DataError

ARROW = "application/vnd.apache.arrow.stream"
MAX_TOTAL_NEIGHBORS = 100_000
MAX_LIVE_REQUESTS = 256
"""How many requests may wait for the model."""

Accept = Annotated[str, Header(description=f"`{ARROW}` for an Arrow stream")]


def _respond_with_json(content: Any) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")


def _choose_table(version: Version, ntype: str | None, column: str = "embedding") -> NodeTable:
    """Returns the table of this node type or, if none is named, the only table that has the column."""
    tables = {name: table for name, table in version.tables.items() if column in table.columns}
    if not tables:
        raise HTTPException(422, f"the output has no {column}s")
    if ntype is None and len(tables) == 1:
        (ntype,) = tables
    if ntype is None or ntype not in tables:
        raise HTTPException(422, f"set `type` to one that has {column}s: {', '.join(tables)}")
    return tables[ntype]


def _to_list(values: pa.Array) -> list:
    if pa.types.is_fixed_size_list(values.type):  # This is several times as fast as `to_pylist`.
        return values.flatten().to_numpy().reshape(len(values), values.type.list_size).tolist()
    return values.to_pylist()


def _respond(
    version: Version, ids: list[Id] | None, known: np.ndarray, columns: dict[str, pa.Array], accept: str, **extras: Any
) -> Response:
    """Answers in JSON or Arrow, with a row for each id that was asked for. An unknown id's row is null.

    `columns` has rows only for the ids that are `known`. `extras` are values that hold for the whole answer.
    """
    positions = known.cumsum() - 1
    if ARROW in accept:
        rows = pa.array(positions, mask=~known)
        arrays: dict[str, Any] = {} if ids is None else {"id": pa.array(map(str, ids), pa.string())}
        arrays["known"] = known
        arrays |= {name: values.take(rows) for name, values in columns.items()}
        metadata = {"version": version.name} | {key: to_json(value) for key, value in extras.items()}
        table = pa.table(arrays, metadata=metadata)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return Response(sink.getvalue().to_pybytes(), media_type=ARROW)
    content: dict[str, Any] = {"version": version.name}
    if ids is not None:
        content["id"] = ids
    for name, column in columns.items():
        values = _to_list(column)
        content[name] = [values[row] if is_known else None for row, is_known in zip(positions, known, strict=True)]
    content["unknown"] = [name for name, is_known in zip(ids or [], known, strict=False) if not is_known]
    return _respond_with_json(content | extras)


def _find_neighbors(
    table: NodeTable, vectors: np.ndarray, k: int, query_rows: np.ndarray | None
) -> dict[str, pa.Array]:
    """Returns the columns `neighbors` and `scores`. A vector that is one of `query_rows` does not find itself."""
    all_rows = [np.empty(0, np.uint64)]
    all_scores = [np.empty(0, np.float32)]
    num_searched = k if query_rows is None else k + 1
    for query, (rows, scores) in enumerate(table.find_nearest(vectors, num_searched)):
        kept = slice(None) if query_rows is None else np.flatnonzero(rows != query_rows[query])[:k]
        all_rows.append(rows[kept])
        all_scores.append(scores[kept])
    offsets = np.cumsum(list(map(len, all_rows)), dtype=np.int32)
    return {
        "neighbors": pa.ListArray.from_arrays(offsets, table.take("id", np.concatenate(all_rows))),
        "scores": pa.ListArray.from_arrays(offsets, pa.array(np.concatenate(all_scores))),
    }


def build_app(versions: Versions, config: ServeConfig, token: str | None) -> ASGIApp:
    """Returns the application. With a `token`, every request but that for its health must bear it."""
    # No /docs page, which would load its scripts from another site.
    app = FastAPI(title="unified-gnn", version=release("unified-gnn"), docs_url=None, redoc_url=None)
    registry = CollectorRegistry()
    id_counter = Counter("ugnn_ids", "Ids looked up", ["known"], registry=registry)
    version_info = Info("ugnn_output", "The version that is being served", registry=registry)
    parser = BodyParser(config)
    # One thread, so that the model takes the memory of one request, and lookups never wait for a thread behind it.
    live_thread = ThreadPoolExecutor(1, thread_name_prefix="live")
    live_places = asyncio.Semaphore(MAX_LIVE_REQUESTS)

    async def read_lookup(request: Request) -> Lookup:
        return await parser.parse(request, Lookup)

    async def read_search(request: Request) -> Search:
        return await parser.parse(request, Search)

    async def read_recommend(request: Request) -> Recommend:
        return await parser.parse(request, Recommend)

    def count_ids(known: np.ndarray) -> None:
        id_counter.labels("true").inc(int(known.sum()))
        id_counter.labels("false").inc(int((~known).sum()))

    def look_up(table: NodeTable, ids: list[Id]) -> tuple[np.ndarray, np.ndarray]:
        """Returns which ids are known, and the rows of those."""
        rows = table.find_rows(ids)
        known = rows >= 0
        count_ids(known)
        return known, rows[known]

    async def answer_live(ask: Callable[[LiveService, Any], Answer], body: LiveBody, accept: str) -> Response:
        """Runs the model of the version that is served when the request's turn comes."""

        def answer() -> Response:
            version = versions.current
            if isinstance(version.live, str):
                raise HTTPException(422, f"this request needs the model, which is not loaded: {version.live}")
            try:
                known, columns = ask(version.live, body)
            except DataError as error:
                raise HTTPException(413 if isinstance(error, TooMuchWork) else 422, f"{error!s:.1000}") from None
            count_ids(known)
            extras = {}
            if "prediction" in columns:
                extras["classes"] = version.live.classes if "probabilities" in columns else None
            return _respond(version, body.ids, known, columns, accept, **extras)

        if live_places.locked():
            raise HTTPException(429, f"{MAX_LIVE_REQUESTS} requests are waiting for the model", {"Retry-After": "1"})
        async with live_places:
            return await asyncio.get_running_loop().run_in_executor(live_thread, answer)

    def look_up_embeddings(body: Lookup, accept: str) -> Response:
        version = versions.current
        table = _choose_table(version, body.type)
        known, rows = look_up(table, body.ids)
        columns = {name: table.take(name, rows) for name in ("embedding", "time") if name in table.columns}
        return _respond(version, body.ids, known, columns, accept)

    def look_up_predictions(body: Lookup, accept: str) -> Response:
        version = versions.current
        table = _choose_table(version, body.type, "prediction")
        known, rows = look_up(table, body.ids)
        names = [name for name in ("prediction", "probabilities", "time") if name in table.columns]
        columns = {name: table.take(name, rows) for name in names}
        return _respond(version, body.ids, known, columns, accept, classes=table.classes)

    @app.post("/embeddings", openapi_extra=describe_body(Lookup))
    async def embeddings(body: Annotated[Lookup, Depends(read_lookup)], accept: Accept = "") -> Response:
        """Returns each id's `embedding`, in the stored graph with any new `nodes` and `edges`."""
        if body.nodes or body.edges:
            return await answer_live(LiveService.embed, body, accept)
        return await run_in_threadpool(look_up_embeddings, body, accept)

    @app.post("/predictions", openapi_extra=describe_body(Lookup))
    async def predictions(body: Annotated[Lookup, Depends(read_lookup)], accept: Accept = "") -> Response:
        """Returns each id's `prediction`, and any `probabilities` of the `classes`, with any additions."""
        if body.nodes or body.edges:
            return await answer_live(LiveService.predict, body, accept)
        return await run_in_threadpool(look_up_predictions, body, accept)

    @app.post("/recommend", openapi_extra=describe_body(Recommend))
    async def recommend(body: Annotated[Recommend, Depends(read_recommend)], accept: Accept = "") -> Response:
        """Returns each user's `k` best unseen items as `neighbors`, and their `scores` by the run's decoder."""
        if len(body.ids) * body.k > MAX_TOTAL_NEIGHBORS:
            raise HTTPException(413, f"a request may ask for at most {MAX_TOTAL_NEIGHBORS:,} neighbours in all")
        return await answer_live(LiveService.recommend, body, accept)

    @app.post("/neighbors", openapi_extra=describe_body(Search))
    def neighbors(body: Annotated[Search, Depends(read_search)], accept: Accept = "") -> Response:
        """Returns the `neighbors` of each vector, or of each id but itself, and their `scores` under the `metric`."""
        if config.metric is None:
            raise HTTPException(422, "serve.metric is null")
        if (body.ids is None) == (body.vectors is None):
            raise HTTPException(422, "give either `ids` or `vectors`")
        if len(body.ids or body.vectors or []) * body.k > MAX_TOTAL_NEIGHBORS:
            raise HTTPException(413, f"a request may ask for at most {MAX_TOTAL_NEIGHBORS:,} neighbours in all")
        version = versions.current
        searched = _choose_table(version, body.among or body.type)
        width = searched.matrices["embedding"].shape[1]
        query_rows = None
        if body.ids is not None:
            table = _choose_table(version, body.type)
            known, rows = look_up(table, body.ids)
            vectors = np.asarray(table.matrices["embedding"][rows])
            if table is searched:
                query_rows = rows
        elif any(len(vector) != width or max(map(abs, vector)) > 1e18 for vector in body.vectors or []):
            raise HTTPException(422, f"each vector must have {width} numbers, of at most 1e18")
        else:
            vectors = np.array(body.vectors, np.float32).reshape(-1, width)
            known = np.ones(len(vectors), bool)
        columns = _find_neighbors(searched, vectors, body.k, query_rows)
        return _respond(version, body.ids, known, columns, accept, metric=searched.metric)

    @app.get(HEALTH_PATH)
    async def health() -> Response:
        """Returns the `status`. `stale` means that a newer output could not be loaded; the log says why."""
        return _respond_with_json({"status": "stale" if versions.failure else "ok", "version": versions.current.name})

    @app.get("/metrics")
    def metrics() -> Response:
        """Returns the server's counters in Prometheus's format."""
        version_info.info({"version": versions.current.name})
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    paths = {getattr(route, "path", "") for route in app.routes}
    return Guard(app, token, config.max_body, paths, registry)
