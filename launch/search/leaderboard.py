"""What a search leaves: its leaderboard, and the config of its best trial."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import optuna
import yaml
from optuna.trial import TrialState

from launch.config.credentials import hide_credentials
from launch.config.interpolation import escape_interpolations
from launch.runs.folder import METRICS
from launch.search.trials import TRIALS, rank_trials
from partition.files.location import Location
from sampling.distributed.ranks import JobError
from unified import ModelConfig
from unified.analysis.anatomy import slots_of

LEADERBOARD = "leaderboard.csv"
BEST_CONFIG = "best.yaml"
_SHOWN_ROWS = 10
_SHOWN_COLUMNS = 6


def write_results(study: optuna.Study, folder: Path, metric: str) -> dict[str, Any]:
    """Writes the leaderboard and the best config, and returns what `ugnn search` prints."""
    trials = study.get_trials(False)
    ranking = rank_trials(study)
    if not ranking:
        errors = (trial.user_attrs["error"] for trial in trials if "error" in trial.user_attrs)
        raise JobError("no trial finished: " + next(errors, ""))
    rows = [_describe_trial(trial, metric) for trial in ranking]
    table = io.StringIO()
    writer = csv.DictWriter(table, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    Location.of(folder / LEADERBOARD).write(table.getvalue().encode())

    best = ranking[0]
    settings = best.user_attrs["settings"] | {"run": str(folder / f"trained-{best.number}")}
    text = yaml.safe_dump(escape_interpolations(hide_credentials(settings)), sort_keys=False, allow_unicode=True)
    Location.of(folder / BEST_CONFIG).write(text.encode())

    run = folder / TRIALS / str(best.number)
    states = [trial.state for trial in trials]
    final_states = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)
    columns = [*list(rows[0])[:_SHOWN_COLUMNS], "lr"]
    return {
        "best": {
            "trial": best.number,
            **json.loads((run / METRICS).read_text()),
            "model": settings["model"],
            "config": str(folder / BEST_CONFIG),
            "run": str(run),
        },
        "trials": {state.name.lower(): states.count(state) for state in final_states},
        "minutes": study.user_attrs["seconds"] / 60,
        "suggestions": study.user_attrs["starts"],
        "leaderboard_file": str(folder / LEADERBOARD),
        "leaderboard": [{column: row[column] for column in columns} for row in rows[:_SHOWN_ROWS]],
    }


def _describe_trial(trial: optuna.trial.FrozenTrial, metric: str) -> dict[str, Any]:
    """Returns a trial's row of the leaderboard."""
    settings = trial.user_attrs["settings"]
    model = ModelConfig.model_validate(settings["model"])
    slots = slots_of(model.main_spec)
    start_slots = slots_of(ModelConfig(name=model.name).main_spec) if model.name else {}
    changes = [f"{slot}: {filling}" for slot, filling in slots.items() if filling != start_slots.get(slot)]
    return {
        "trial": trial.number,
        f"val_{metric}": trial.value,
        "start": model.name,
        "changed": "; ".join(changes),
        **model.model_dump(include={"hidden", "layers", "dropout", "input_dropout", "norm", "skip"}),
        **{key: settings["train"][key] for key in ("lr", "weight_decay")},
        **slots,
    }
