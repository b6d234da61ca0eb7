"""`ugnn export`: traces a run's best model, checks the file in onnxruntime, and only then writes it."""

from typing import Any

from launch.config import Config
from launch.errors import ConfigError
from launch.export.file import finish_file
from launch.export.module import ExportedModel
from launch.export.ports import Port
from launch.export.saved import MAX_FILE_BYTES, load_saved_model
from launch.export.tracing import NotExportable, trace
from launch.export.trials import TRACED, check_file, draw_inputs
from launch.inference.trained import read_saved_run
from launch.runs.folder import RunFolder
from partition.files.location import Location
from sampling.distributed.ranks import Ranks

_FILE = "model.onnx"


def export(config: Config, ranks: Ranks) -> dict[str, Any]:
    """Writes the ONNX file, and returns where it is, with its inputs and outputs."""
    folder = RunFolder(config.path("run"), ranks)
    output = Location.of(config.out) if config.out else folder.root / _FILE
    if output.fs.isdir(output.path):
        raise ConfigError(f"{output} is a folder; set `out` to the file to write, as in out={_FILE}")
    if output.exists() and not config.overwrite:
        raise ConfigError(f"{output} exists; overwrite=true replaces it")
    run = read_saved_run(folder).with_one_task(config.infer.task)
    saved = load_saved_model(run, config.store or run.config.path("store"), config.sampler.temporal)
    module = ExportedModel(saved)
    try:
        content = _build_file(module, run.digest)
        difference = check_file(content, module)
    except NotExportable as error:
        raise ConfigError(f"{saved.name} cannot be exported: {error}") from error
    output.write(content)
    return {
        "out": str(output),
        "bytes": len(content),
        "largest_difference": difference,
        "inputs": list(map(_summarize_port, module.inputs)),
        "outputs": list(map(_summarize_port, module.outputs)),
    }


def _build_file(module: ExportedModel, checkpoint: str) -> bytes:
    size = sum(tensor.nbytes for tensor in module.state_dict().values())
    size += sum(table.ids.nbytes + 8 * len(table.ids) for table in module.saved.learned.values())
    if size > 0.99 * MAX_FILE_BYTES:  # The rest is for its operators and its metadata.
        raise NotExportable(f"its weights and ids take {size / 2**30:.1f} GiB, and an ONNX file holds 2")
    model = trace(module, draw_inputs(module, TRACED))
    finish_file(model, module, checkpoint)
    return model.SerializeToString()


def _summarize_port(port: Port) -> dict[str, str]:
    shape = f"[{', '.join(map(str, port.shape))}]"
    return {"name": port.name, "dtype": port.dtype, "shape": shape, "meaning": port.meaning}
