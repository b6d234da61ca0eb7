"""Models of release 0.1, whose fillings have since been split up, give the same results and go on alike."""

import json
import re

import pytest
import safetensors.torch
import torch
from safetensors import safe_open

from launch.runs.checkpoint import Checkpoint
from launch.runs.folder import RunFolder, describe_differences
from launch.runs.recorded_model import keep_recorded_model
from tests.jobs import ROOT
from tests.unified.upgraded import graph_and_features, outputs, take_step
from unified import Model, ModelConfig

RELEASED = ROOT / "tests" / "released"
with safe_open(RELEASED / "layers.safetensors", "pt") as file:
    SETTINGS = {case: json.loads(text) for case, text in file.metadata().items()}


def checkpoint_of(case):
    """A checkpoint of format 2, with this case's model in it."""
    meta = safetensors.torch.load_file(RELEASED / "format-2" / "run" / "last.safetensors")["meta"]
    meta = json.loads(meta.numpy().tobytes())
    meta["settings"]["model"] = SETTINGS[case]
    tensors = safetensors.torch.load_file(RELEASED / "layers.safetensors")
    tensors = {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{case}/")}
    tensors |= {f"best/{name[6:]}": tensor.clone() for name, tensor in tensors.items() if name.startswith("model/")}
    tensors["meta"] = torch.frombuffer(bytearray(json.dumps(meta).encode()), dtype=torch.uint8)
    return Checkpoint.decode(safetensors.torch.save(tensors), case)


@pytest.mark.parametrize("case", sorted(SETTINGS))
def test_a_released_model_opens_and_resumes(case):
    checkpoint, typed = checkpoint_of(case), case.startswith("typed")
    settings, groups = checkpoint.meta.settings["model"], checkpoint.groups
    config = ModelConfig.model_validate(settings | {"layer": None} if settings["name"] else settings)
    config = keep_recorded_model(config, settings)
    assert not describe_differences(ModelConfig.from_record(settings).spelled_out(), config.spelled_out())
    model = Model(config, 3, 2, graph_and_features(typed)[0].schema)
    for group in ("best", "model"):
        model.load_state_dict(groups[group])
    torch.testing.assert_close(outputs(model.eval(), typed), groups["outputs"]["saved"], atol=1e-5, rtol=0)

    # Adam magnifies float32's rounding, which differs among CPUs. So `later` is what the release gives in float64.
    model.double()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-4)
    state = optimizer.state_dict()
    for key, tensor in groups["optimizer"].items():
        position, moment = key.split(".")
        state["state"].setdefault(int(position), {})[moment] = tensor
    optimizer.load_state_dict(state)
    for _ in range(2):
        take_step(model.train(), optimizer, typed)
    torch.testing.assert_close(outputs(model.eval(), typed), groups["outputs"]["later"], atol=1e-8, rtol=0)


@pytest.mark.parametrize("case", ["towers", "typed_tokens", "typed_branches"])
def test_a_released_runs_config_opens(case, tmp_path, ranks):
    (tmp_path / "config.yaml").write_text(json.dumps({"model": SETTINGS[case]}))
    (tmp_path / "last.safetensors").touch()
    saved = RunFolder(str(tmp_path), ranks).read_config()
    recorded = ModelConfig.from_record(checkpoint_of(case).meta.settings["model"])
    assert not describe_differences(recorded.spelled_out(), saved.model.spelled_out())


@pytest.mark.parametrize(
    "slot", [{"mix": "token_attention"}, {"update": "towers"}, {"update": {"name": "two_branches"}}]
)
def test_a_new_config_is_told_what_to_write_instead(slot):
    with pytest.raises(ValueError, match=re.escape("before_mix: ")):
        ModelConfig(layer={"propagation": "mean"} | slot)
