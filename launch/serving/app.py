"""The HTTP interface."""

from importlib.metadata import version as release
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Info, generate_latest
from pydantic_core import to_json
from starlette.types import ASGIApp

from launch.config.serving import ServeConfig
from launch.serving.bodies import BodyParser, Lookup, Search, describe_body
from launch.serving.guard import OPEN, Guard
from launch.serving.shelf import Id, Shelf
from launch.serving.versions import Version, Versions

ARROW = "application/vnd.apache.arrow.stream"
MOST_FOUND = 100_000

Accept = Annotated[str, Header(description=f"`{ARROW}` for an Arrow stream")]


def _json(content: Any, status: int = 200) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, media_type="application/json")


def _shelf(version: Version, kind: str | None, column: str = "embedding") -> Shelf:
    having = {name: shelf for name, shelf in version.shelves.items() if column in shelf.columns}
    if kind in having or (kind is None and len(having) == 1):
        return having[kind or next(iter(having))]
    raise HTTPException(
        422, f"set `type` to one that has {column}s: {', '.join(having)}" if having else f"the output has no {column}s"
    )


def _plain(values: pa.Array) -> list:
    if pa.types.is_fixed_size_list(values.type):  # Several times as fast as Arrow's own.
        return values.flatten().to_numpy().reshape(len(values), values.type.list_size).tolist()
    return values.to_pylist()


def _answer(
    version: Version, ids: list[Id] | None, known: np.ndarray, found: dict[str, pa.Array], accept: str, **more: Any
) -> Response:
    """`found` has a row for each id that is known. The answer has one for each that was asked, null where it is not."""
    places = known.cumsum() - 1
    if ARROW in accept:
        rows = pa.array(places, mask=~known)
        given = {} if ids is None else {"id": pa.array(map(str, ids), pa.string())}
        metadata = {"version": version.name} | {key: to_json(value) for key, value in more.items()}
        table, sink = (
            pa.table(given | {"known": known} | {n: v.take(rows) for n, v in found.items()}, metadata=metadata),
            pa.BufferOutputStream(),
        )
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return Response(sink.getvalue().to_pybytes(), media_type=ARROW)
    columns = {name: _plain(values) for name, values in found.items()}
    columns = {
        name: [own[at] if there else None for at, there in zip(places, known, strict=True)]
        for name, own in columns.items()
    }
    unknown = [name for name, there in zip(ids or [], known, strict=False) if not there]
    return _json(
        {"version": version.name, **({} if ids is None else {"id": ids}), **columns, "unknown": unknown, **more}
    )


def _neighbors(shelf: Shelf, vectors: np.ndarray, k: int, own_rows: np.ndarray | None) -> dict[str, pa.Array]:
    rows, scores = [np.empty(0, np.uint64)], [np.empty(0, np.float32)]
    for place, (near, values) in enumerate(shelf.nearest(vectors, k + (own_rows is not None))):
        kept = slice(None) if own_rows is None else np.flatnonzero(near != own_rows[place])[:k]
        rows.append(near[kept])
        scores.append(values[kept])
    offsets = np.cumsum(list(map(len, rows)), dtype=np.int32)
    found = {"neighbors": shelf.take("id", np.concatenate(rows)), "scores": pa.array(np.concatenate(scores))}
    return {name: pa.ListArray.from_arrays(offsets, values) for name, values in found.items()}


def application(versions: Versions, config: ServeConfig, token: str | None) -> ASGIApp:
    # No /docs page, which would load its scripts from another site.
    app, registry = (
        FastAPI(title="unified-gnn", version=release("unified-gnn"), docs_url=None, redoc_url=None),
        CollectorRegistry(),
    )
    asked = Counter("ugnn_ids", "Ids looked up", ["known"], registry=registry)
    served = Info("ugnn_output", "The version that is being served", registry=registry)

    parser = BodyParser(config.max_ids)

    async def read_lookup(request: Request) -> Lookup:
        return await parser.parse(request, Lookup)

    async def read_search(request: Request) -> Search:
        return await parser.parse(request, Search)

    def find(shelf: Shelf, ids: list[Id]) -> tuple[np.ndarray, np.ndarray]:
        known = (rows := shelf.find(ids)) >= 0
        asked.labels("true").inc(int(known.sum()))
        asked.labels("false").inc(int((~known).sum()))
        return known, rows[known]

    @app.post("/embeddings", openapi_extra=describe_body(Lookup))
    def embeddings(body: Annotated[Lookup, Depends(read_lookup)], accept: Accept = "") -> Response:
        """Each id's `embedding`."""
        shelf = _shelf(version := versions.current, body.type)
        known, rows = find(shelf, body.ids)
        found = {name: shelf.take(name, rows) for name in ("embedding", "time") if name in shelf.columns}
        return _answer(version, body.ids, known, found, accept)

    @app.post("/predictions", openapi_extra=describe_body(Lookup))
    def predictions(body: Annotated[Lookup, Depends(read_lookup)], accept: Accept = "") -> Response:
        """Each id's `prediction`, and any `probabilities` of the `classes`."""
        shelf = _shelf(version := versions.current, body.type, "prediction")
        known, rows = find(shelf, body.ids)
        names = [name for name in ("prediction", "probabilities", "time") if name in shelf.columns]
        found = {name: shelf.take(name, rows) for name in names}
        return _answer(version, body.ids, known, found, accept, classes=shelf.classes)

    @app.post("/neighbors", openapi_extra=describe_body(Search))
    def neighbors(body: Annotated[Search, Depends(read_search)], accept: Accept = "") -> Response:
        """The `neighbors` of each id, apart from itself, or of each vector, and their `scores` under the `metric`."""
        if config.metric is None or (body.ids is None) == (body.vectors is None):
            raise HTTPException(422, "give either `ids` or `vectors`" if config.metric else "serve.metric is null")
        if len(body.ids or body.vectors or []) * body.k > MOST_FOUND:
            raise HTTPException(413, f"a request may ask for at most {MOST_FOUND:,} neighbours in all")
        among = _shelf(version := versions.current, body.among or body.type)
        width, own_rows = among.matrices["embedding"].shape[1], None
        if body.ids is not None:
            known, rows = find(shelf := _shelf(version, body.type), body.ids)
            vectors, own_rows = np.asarray(shelf.matrices["embedding"][rows]), rows if shelf is among else None
        elif any(len(vector) != width or max(map(abs, vector)) > 1e18 for vector in body.vectors or []):
            raise HTTPException(422, f"each vector must have {width} numbers, of at most 1e18")
        else:
            vectors = np.array(body.vectors, np.float32).reshape(-1, width)
            known = np.ones(len(vectors), bool)
        found = _neighbors(among, vectors, body.k, own_rows)
        return _answer(version, body.ids, known, found, accept, metric=among.metric)

    @app.get(OPEN)
    async def health() -> Response:
        """`stale` means that a newer output could not be loaded; the log says why."""
        return _json({"status": "stale" if versions.failure else "ok", "version": versions.current.name})

    @app.get("/metrics")
    def metrics() -> Response:
        """For Prometheus."""
        served.info({"version": versions.current.name})
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return Guard(app, token, config.max_body, {getattr(route, "path", "") for route in app.routes}, registry)
