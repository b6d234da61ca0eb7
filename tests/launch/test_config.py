import pytest

from launch.errors import ConfigError
from tests.jobs import config
from unified import ZOO


def from_yaml(tmp_path, text, *overrides):
    (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return config(*overrides, f"config={tmp_path / 'c.yaml'}")


@pytest.mark.parametrize(
    "text", ["010", "no", "1e3", "1.10", "2024-01-01", "12", "$HOME/x", "???", r"\???", "1_000", "12:30"]
)
def test_text_stays_as_typed(tmp_path, text):
    assert config(f"run={text}").run == from_yaml(tmp_path, f"run: {text}").run == text


def test_numbers_columns_and_overrides(tmp_path):
    text = "train: {lr: 1e-3, epochs: 010}\ndata:\n  directed: yes\n  nodes:\n"
    text += "    1: {path: a, id: no, label: '3', split: 4, features: [1..9, x]}\npartition: {memory: 2GB}\nmodel:\n"
    found = from_yaml(tmp_path, text, "train.batch_size=7", "sampler.fanouts=[3,-1]", "data.nodes.1.path=a: b #c")
    nodes = found.data.nodes["1"]
    assert (nodes.path, nodes.id, nodes.label, nodes.split) == ("a: b #c", "no", ["3"], 4)
    assert [feature.column for feature in nodes.features] == ["1..9", "x"]
    assert (found.train.lr, found.train.epochs, found.train.batch_size) == (0.001, 10, 7)
    assert (found.sampler.fanouts, found.data.directed, found.partition.memory) == ([3, -1], True, 2 * 10**9)


def test_slots_spelled_out_in_yaml(tmp_path):
    text = """
    model:
      layer:
        domain: nodes
        channels: heads
        propagation: {name: attention, slope: 0.2, self_loops: true}
        message: linear
        mix: concat
        ego: none
        update: {name: activation, function: elu}
    """
    assert from_yaml(tmp_path, text).model.spec == ZOO["gat"].layer


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.epohcs=3", "unknown key 'train.epohcs'; did you mean 'train.epochs'"),
        ("lr=3", "did you mean 'train.lr'"),
        ("data.nodes.paper.pth=x", "did you mean 'data.nodes.paper.path'"),
        ("model.layer.propogation=mean", "did you mean 'model.layer.propagation'"),
        ("model.layer.mix=sum", "model.layer.propagation is not set"),
        ("model.name=gnc", f"model.name is 'gnc'; did you mean .* lists all {len(ZOO)}"),
        ("model=gcn", "model is a section and takes keys, not 'gcn'"),
        ("train.lr=fast", "train.lr is 'fast'"),
        ("train.lr=nan", "train.lr is 'nan'"),
        ("model.dropout=1", "model.dropout is 1"),
        ("sampler.fanouts=[3,-2]", "sampler.fanouts is -2"),
        ("sampler.fanouts=[3,", "sampler.fanouts, line 1"),
        ("store=", "store is ''"),
        ("--epochs", "arguments are key=value"),
        ("config=nowhere.yaml", "there is no config file at .*nowhere.yaml"),
    ],
)
def test_a_mistake_names_its_key(argument, message):
    with pytest.raises(ConfigError, match=message):
        config(argument)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nrun: a\nseed: 2\n", "line 3: 'seed' is given twice"),
        ("train:\n\tlr: 1\n", "line 2.* not tabs"),
        ("train:\n  lr:\xa01\n  epochs: 2\n", "no-break space"),
        ("just words", "is not a config"),
        ("run: !!python/name:os.getcwd ''", "could not determine a constructor"),
        ("run: café".encode("cp1252"), "not YAML in UTF-8"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        from_yaml(tmp_path, text)
