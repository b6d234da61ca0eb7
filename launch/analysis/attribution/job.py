"""`ugnn explain` with `explain.ids` or `explain.pairs`."""

from typing import Any

import torch

from launch import console
from launch.analysis.attribution.examples import read_examples
from launch.analysis.attribution.explainer import Explainer
from launch.analysis.attribution.scores import check_task
from launch.analysis.attribution.views import render_explanations, tabulate
from launch.analysis.pages import choose_page
from launch.config import Config
from launch.errors import ConfigError
from launch.inference.trained import SavedRun, TrainedModel, read_saved_run
from launch.runs.folder import RunFolder
from launch.tasks import TASKS
from sampling.data.shards import ShardedGraph
from sampling.distributed.ranks import Ranks

_PAGE = "explanation.html"


def explain_predictions(config: Config, ranks: Ranks) -> dict[str, Any]:
    """Explains the predictions that `ugnn infer` would give, writes their page, and returns them."""
    options = config.explain
    if options.ids is not None and options.pairs is not None:
        raise ConfigError("give either explain.ids or explain.pairs, not both")
    folder = RunFolder(config.path("run"), ranks)
    page = choose_page(options.output, folder.root / _PAGE, config.overwrite)

    run = _choose_task(read_saved_run(folder), config)
    trained = _load_model(run, config, ranks)
    name = run.config.model.name or "this model"
    check_task(trained, has_pairs=options.pairs is not None)
    examples = read_examples(trained, options)

    explainer = Explainer(trained, examples, options, name)
    explanations = []
    with console.progress() as bars, console.watched(bars, "explaining") as report_progress:
        for example in examples:
            explanations.append(explainer.explain(example))
            report_progress(len(explanations) / len(examples))

    store = trained.visibility.store
    result = {
        "page": str(page),
        "run": str(folder.root),
        "store": str(store.store.root),
        "model": run.config.model.name,
        "predictions": [explanation.summary for explanation in explanations],
    }
    is_typed = len(store.ntypes) > 1 or sum(not relation.reverse_of for relation in store.manifest.relations) > 1
    page.write(render_explanations(result, explanations, is_typed).encode())
    return result if config.format == "json" else tabulate(result, is_typed)


def _choose_task(run: SavedRun, config: Config) -> SavedRun:
    """Of several tasks, takes `infer.task`, or else the first that predicts what is asked for."""
    wants_edges = config.explain.pairs is not None
    classes = {name: TASKS[meta.settings["task"]["name"]] for name, meta in run.checkpoint.meta.tasks.items()}
    suitable = [name for name, task in classes.items() if (task.level == "edge") == wants_edges]
    return run.with_one_task(config.infer.task or next(iter(suitable), None))


def _load_model(run: SavedRun, config: Config, ranks: Ranks) -> TrainedModel:
    """The keys that decide what `ugnn infer` sees decide it here too."""
    if module := run.checkpoint.meta.settings["model"].get("module"):
        raise ConfigError(
            f"the predictions of {module} cannot be explained: a module of your own does not declare how it reads edges"
        )
    overrides = {key: value for key, value in config.infer if key in config.infer.model_fields_set}
    infer_config = run.config.infer.model_copy(update=overrides)
    store = ShardedGraph(config.store or run.config.path("store"), ranks, config.verify)
    labels = getattr(config.task, "labels", None)
    return TrainedModel(run, store, torch.device("cpu"), None, infer_config, config.sampler.temporal, labels)
