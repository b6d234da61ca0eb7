"""Chooses the encoder of a feature column, and joins the columns' features."""

from collections.abc import Sequence

import numpy as np

from partition.config import FeatureConfig, NodeTableConfig
from partition.errors import DataError
from partition.external.workspace import Workspace
from partition.ingest.cells import Cells
from partition.ingest.encoders import Encoder, FeatureEncoder
from partition.ingest.features.categories import CategoryEncoder
from partition.ingest.features.numbers import DurationEncoder, NumberEncoder
from partition.ingest.features.sentences import SentenceEncoder
from partition.ingest.features.tfidf import TfidfEncoder
from partition.ingest.features.timestamps import TimestampEncoder
from partition.ingest.sources import Source
from partition.store.manifest import Encoding

_NODE_TERMS = 2048
_OTHER_TERMS = 256  # The features of edges and graphs are stored dense.
_STORED_AS = {"one_hot": ("categorical",), "categorical": ("categorical", "embedding")}


def build_feature_encoder(
    config: FeatureConfig, source: Source, like: Encoding | None, work: Workspace | None
) -> FeatureEncoder:
    """Returns a feature column's encoder. What the config leaves unsaid is as in `like`.

    Only a text model needs a workspace.
    """
    encode = config.encode or "number"
    if like:
        if config.encode and like.encode not in _STORED_AS.get(encode, (encode,)):
            raise DataError(f"the column {like.column!r} is encoded as {like.encode} in data.like, not as {encode}")
        encode = "one_hot" if like.encode == "categorical" else like.encode
    is_nodes = isinstance(source.config, NodeTableConfig)
    fill = source.config.fill if config.fill is None else config.fill
    if encode == "number":
        return NumberEncoder(fill, like)
    if encode == "duration":
        return DurationEncoder(fill, like)
    if encode == "timestamp":
        return TimestampEncoder(source.config, source.key, like)
    if encode == "text":
        model = config.model or (like.model if like else None)
        if model:
            assert work is not None
            return SentenceEncoder(model, work, source.key)
        return TfidfEncoder(config.width or (_NODE_TERMS if is_nodes else _OTHER_TERMS), like)
    if encode == "embedding" and not is_nodes:
        raise DataError(
            f"{source.key}.features: only a node's column can have `encode: embedding`; for {config.column!r} "
            "set `encode: one_hot`, or make its values the nodes of a type of their own"
        )
    if encode == "categorical" and not is_nodes:
        encode = "one_hot"
    return CategoryEncoder(config.model_copy(update={"encode": encode}), like)


def join_features(
    encoders: Sequence[Encoder], columns: Sequence[Cells], matrices: Sequence[np.ndarray], normalize: str, dtype: str
) -> np.ndarray:
    """Returns the stored features, given what each column's encoder has made of it, `data.normalize` and the dtype."""
    features = np.hstack(matrices) if len(matrices) > 1 else matrices[0]
    if normalize == "row":
        features = _normalize_rows(encoders, features)
    elif dtype == "float16":
        for cells, matrix in zip(columns, matrices, strict=True):
            cells.refuse((np.abs(matrix) > 65504).any(1), "data.dtype=float16 holds at most 65,504")
    return features.astype(dtype, copy=False)


def _normalize_rows(encoders: Sequence[Encoder], features: np.ndarray) -> np.ndarray:
    """Divides each row by the sum of its magnitudes. The codes of categories are no amounts, and take no part."""
    is_amount = np.repeat([not encoder.gives_codes for encoder in encoders], [encoder.width for encoder in encoders])
    amounts = features if is_amount.all() else features[:, is_amount]
    sums = np.abs(amounts).sum(1, keepdims=True, dtype=np.float64)
    return np.divide(features, np.where(sums > 0, sums, 1), out=features.copy(), where=is_amount)
