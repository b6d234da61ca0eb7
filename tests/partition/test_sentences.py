"""Text encoded by a sentence-transformers model, against that library's own result."""

import json
import shutil

import numpy as np
import pytest

from partition.errors import DataError
from partition.ingest.features import sentences
from partition.ingest.records import RecordEncoder
from partition.store.reader import Store
from tests.graphs import Stored, build, fingerprint, write

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [f"{animal} number {i}" for i in range(7) for animal in ("a cat", "the old dog", "")]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    pytest.importorskip("sentence_transformers")
    try:
        return sentences.load_sentence_model(NAME)
    except DataError as error:
        pytest.skip(f"the model cannot be had: {error}")


@pytest.fixture(scope="module")
def folder_of_model(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model.save(str(folder), create_model_card=False)
    return folder


def build_from(folder, name, texts=TEXTS, dst=1, **data):
    write(folder / "tables", nodes={"id": range(len(texts)), "t": texts}, edges={"src": [0], "dst": [dst]})
    features = {"features": {"column": "t", "encode": "text", "model": str(name)}} if name else {}
    return build(folder, 2, "hash", nodes={"node": features}, **data)


def read_matrix(store):
    return np.array([row for _, row in sorted(Stored(store).by_id("feat").items())])


def test_vectors_are_the_models_and_a_later_store_takes_the_same_model(tmp_path, model, monkeypatch):
    monkeypatch.setattr(sentences, "BLOCK_ROWS", 8)
    monkeypatch.setattr("partition.ingest.rows._MOST_BATCH_BYTES", 5 * 1600)  # Batches straddle the blocks.
    first = build_from(tmp_path / "first", NAME, [*TEXTS, None])
    expected = model.encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(read_matrix(first), [*expected, np.zeros(384)], atol=1e-5)
    later = build_from(tmp_path / "later", None, TEXTS[::-1], like=str(first))
    np.testing.assert_allclose(read_matrix(later), expected[::-1], atol=1e-5)


def test_a_build_goes_on_from_the_blocks_that_are_whole_and_unchanged(tmp_path, folder_of_model, monkeypatch):
    monkeypatch.setattr(sentences, "BLOCK_ROWS", 4)
    changed = [*TEXTS[:5], "another text", *TEXTS[6:]]
    expected = fingerprint(build_from(tmp_path / "straight", folder_of_model, changed))
    embed = sentences.SentenceEncoder._embed
    first_texts = []

    def embed_until_interrupted(self, texts):
        first_texts.append(texts[0])
        if len(first_texts) == 5:
            raise KeyboardInterrupt
        return embed(self, texts)

    monkeypatch.setattr(sentences.SentenceEncoder, "_embed", embed_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        build_from(tmp_path, folder_of_model)
    (blocks,) = tmp_path.glob("store/.ugnn-scratch/*/blocks")
    blocks.write_bytes(blocks.read_bytes()[:-100])
    with pytest.raises(DataError, match="unknown node"):  # A refusal loses none of them either.
        build_from(tmp_path, folder_of_model, changed, dst=99)
    assert fingerprint(build_from(tmp_path, folder_of_model, changed)) == expected
    assert first_texts[5:] == [TEXTS[row] for row in (4, 12, 16, 20)]
    assert not (tmp_path / "store" / ".ugnn-scratch").exists()


def test_other_weights_are_told_apart_whatever_their_name(tmp_path, folder_of_model):
    first = build_from(tmp_path / "first", folder_of_model, TEXTS[:2])
    other = sentences.load_sentence_model(str(folder_of_model))
    next(other.parameters()).data += 1e-3
    other.save(str(tmp_path / "other"), create_model_card=False)
    assert Store(first).manifest.node_types[0].features.encodings[0].model == str(folder_of_model)
    with pytest.raises(DataError, match="'t' is encoded by another text model"):
        build_from(tmp_path / "later", tmp_path / "other", TEXTS[:2], like=str(first))


def test_a_model_with_a_pickle_or_with_code_of_its_own_is_refused(tmp_path, folder_of_model):
    copy = shutil.copytree(folder_of_model, tmp_path / "copy")
    (copy / "1_Pooling" / "pytorch_model.bin").touch()
    with pytest.raises(DataError, match="is a pickle"):
        sentences.load_sentence_model(str(copy))
    (copy / "1_Pooling" / "pytorch_model.bin").unlink()
    (copy / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Pooling: ...\n")
    modules = json.loads((copy / "modules.json").read_text())
    modules[1]["type"] = "custom.Pooling"
    (copy / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(DataError, match="cannot be loaded"):
        sentences.load_sentence_model(str(copy))
    assert not (tmp_path / "ran").exists()


def test_a_requests_texts_are_embedded_as_the_stores_were(tmp_path, folder_of_model):
    store = build_from(tmp_path, folder_of_model)
    manifest = Store(store).manifest
    encoder = RecordEncoder(manifest, manifest.node_types[0], ["feat"])
    encoded = encoder.encode("nodes", [{"t": TEXTS[1]}, {"t": TEXTS[2]}, {}], str)
    np.testing.assert_allclose(encoded.columns["feat"][:2], read_matrix(store)[1:3], atol=1e-5)
    assert not encoded.columns["feat"][2].any()
