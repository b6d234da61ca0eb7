"""Encodes free text with a sentence-transformers model. What it has computed survives a kill."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from partition.errors import DataError
from partition.external.spill import Spill
from partition.external.team import Team
from partition.external.workspace import Workspace, digest
from partition.ingest.cells import Cells
from partition.ingest.encoders import FeatureEncoder
from partition.ingest.features.tfidf import read_text
from partition.store.manifest import Encoding

log = logging.getLogger(__name__)

BLOCK_ROWS = 256
"""A vector's last bits depend on the texts that share its batch, so blocks do not follow `partition.memory`."""
_CHECKSUM_BYTES = 32
_LIBRARY_BYTES = 10**9  # torch, transformers, and the activations of a batch
_SAFE_FILES = ["*.safetensors", "*.json", "*.txt", "*.model"]


def load_sentence_model(name: str) -> Any:
    """Loads a model from a folder or the Hugging Face Hub. It unpickles nothing, and runs none of the model's code."""
    try:
        from huggingface_hub import snapshot_download
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise DataError(f"the text model {name} needs the extra `text`: pip install '.[text]'") from None
    try:
        folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=_SAFE_FILES))
        for pickle in folder.rglob("*model*.bin"):
            if pickle.name.startswith(("pytorch", "adapter")) and not any(pickle.parent.glob("*.safetensors")):
                raise ValueError(f"{pickle} is a pickle, and only safetensors are read")
        return SentenceTransformer(str(folder), trust_remote_code=False, model_kwargs={"use_safetensors": True})
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise DataError(
            f"the text model {name} cannot be loaded ({reason:.400}); `model` names a folder, or a model of the "
            "Hugging Face Hub such as sentence-transformers/all-MiniLM-L6-v2"
        ) from error


def _hash_weights(model: Any) -> str:
    hasher = hashlib.sha256()
    for parameter in model.parameters():
        hasher.update(parameter.detach().float().cpu().contiguous().numpy().data)
    return hasher.hexdigest()[:16]


def _embed_texts(model: Any, texts: list[str], shape: tuple[int, int]) -> np.ndarray:
    """Returns a matrix of this shape, whose rows are zeros but for those of the texts that are not empty."""
    vectors = np.zeros(shape, np.float32)
    filled = [row for row, text in enumerate(texts) if text.strip()]
    if filled:
        sentences = [texts[row] for row in filled]
        vectors[filled] = model.encode(sentences, normalize_embeddings=True, show_progress_bar=False)
    return vectors


class LoadedSentenceEncoder(FeatureEncoder):
    """Embeds a few texts at a time, as a `SentenceEncoder` has embedded those of a store."""

    def __init__(self, like: Encoding) -> None:
        assert like.model is not None
        self.width = like.width
        self._model = load_sentence_model(like.model)
        if _hash_weights(self._model) != like.weights:
            raise DataError(f"the text model {like.model} has other weights than when the store was built")

    def encode(self, *cells: Cells) -> np.ndarray:
        texts = read_text(cells[0]).to_pylist()
        return _embed_texts(self._model, texts, (len(texts), self.width))


class SentenceEncoder(FeatureEncoder):
    """Gives each text the model's vector, at unit length. A missing text gets zeros.

    The survey embeds the column, a block of rows at a time, into a scratch file that outlives a failed build. Each
    block ends in a checksum of its texts and its vectors, by which the next build knows what it can keep.
    A block that is on several ranks is embedded whole by each, so that no vector depends on the number of ranks.
    """

    surveys = True
    needs_row_numbers = True

    def __init__(self, name: str, work: Workspace, key: str) -> None:
        self._name = name
        self._work = work
        self._key = key
        self._model: Any = None
        self._weights = ""
        self._waiting: dict[int, list[str]] = {}
        """The texts of each block that is not yet full, by the block's number."""
        self._first_block: int | None = None
        """The number of the block with which this rank's file starts."""
        self._num_blocks = 0
        self._num_reused = 0

    def peek(self, *cells: Cells) -> None:
        self._work.budget.reserve("a text model", _LIBRARY_BYTES)
        self._model = load_sentence_model(self._name)
        self._weights = _hash_weights(self._model)
        self.width = self._model.encode([""]).shape[1]
        self._vector_bytes = 4 * BLOCK_ROWS * self.width
        self._path = self._work.keep(f"text-{digest([self._key, cells[0].name, self._weights])}") / "blocks"
        self._path.touch()

    def survey(self, *cells: Cells) -> None:
        text = read_text(cells[0])
        row = cells[0].rows_before
        if self._first_block is None:
            self._first_block = row // BLOCK_ROWS
        while len(text):
            block = row // BLOCK_ROWS
            room = BLOCK_ROWS - row % BLOCK_ROWS
            self._waiting.setdefault(block, []).extend(text[:room].to_pylist())
            text = text[room:]
            row += room
            if len(self._waiting[block]) == BLOCK_ROWS:
                self._finish_block(block)

    def merge(self, team: Team) -> None:
        runs = [run for waiting in team.gather_json(list(self._waiting.items())) for run in waiting]
        for block in self._waiting:
            self._waiting[block] = [text for other_block, texts in runs if other_block == block for text in texts]

    def _finish_block(self, block: int) -> None:
        """Embeds a block's waiting texts, unless the file has their vectors already."""
        texts = self._waiting.pop(block)
        place = block - (self._first_block or 0)
        start = place * (self._vector_bytes + _CHECKSUM_BYTES)
        self._num_blocks = max(self._num_blocks, place + 1)

        def compute_checksum(vectors: bytes) -> bytes:
            return hashlib.sha256(json.dumps(texts).encode() + vectors).digest()

        with self._path.open("r+b") as file:
            file.seek(start)
            if compute_checksum(file.read(self._vector_bytes)) == file.read(_CHECKSUM_BYTES):
                self._num_reused += len(texts)
                return
            vectors = self._embed(texts).tobytes()
            file.seek(start)
            file.write(vectors + compute_checksum(vectors))

    def _embed(self, texts: list[str]) -> np.ndarray:
        return _embed_texts(self._model, texts, (BLOCK_ROWS, self.width))

    def settle(self) -> None:
        for block in list(self._waiting):
            self._finish_block(block)
        self._model = None
        if num_reused := self._work.team.sum(self._num_reused):
            log.info(f"{num_reused:,} texts of {self._key} were embedded by an earlier run")

    def encode(self, *cells: Cells) -> np.ndarray:
        first = cells[0].rows_before - BLOCK_ROWS * (self._first_block or 0)
        count = len(cells[0].values)
        block_values = (self._vector_bytes + _CHECKSUM_BYTES) // 4
        file = Spill(path=str(self._path), dtype="<f4", shape=(block_values,), rows=self._num_blocks)
        blocks = file.read(first // BLOCK_ROWS, (first + count - 1) // BLOCK_ROWS + 1)
        vectors = blocks[:, : BLOCK_ROWS * self.width].reshape(-1, self.width)
        return vectors[first % BLOCK_ROWS :][:count]

    def count_entries(self, *cells: Cells) -> int:
        return self.width * sum(bool(text.strip()) for text in read_text(cells[0]).to_pylist())

    def describe(self, column: str) -> Encoding:
        return Encoding(column=column, width=self.width, encode="text", model=self._name, weights=self._weights)
