"""Shows explanations as the terminal's tables, and as one HTML file that has no script and fetches nothing."""

from typing import Any

from launch.analysis.attribution.explainer import Explanation
from launch.analysis.attribution.picture import BOX_HEIGHT, BOX_WIDTH
from launch.analysis.attribution.rankings import Rows
from launch.analysis.pages import render_page

_LISTS = ("edges", "features", "nodes", "columns")
_TYPES = ("type", "src_type", "dst_type")
_TEXTS = ("id", "src", "dst", "time", "value", "label")  # As numbers, they would get separators or be rounded.


def tabulate(result: dict[str, Any], is_typed: bool) -> dict[str, Any]:
    """Returns the command's result in a form that `console.report` prints as a few tables for each prediction."""
    tables = {key: value for key, value in result.items() if key != "predictions"}
    for number, summary in enumerate(result["predictions"], 1):
        title = f"{number}: {_name_example(summary)}"
        keys = ("prediction", "probability", "explains", "score", "score_without_edges", "score_without_features")
        values = {key: summary[key] for key in keys if key in summary}
        if "label" in summary:
            values["prediction"] = _format_prediction(summary)
        tables[title] = [{"": key.replace("_", " "), " ": value} for key, value in values.items()]
        tables |= {f"{title}: {name}": rows for name, rows in _trim_lists(summary, is_typed).items()}
        if summary["notes"]:
            tables[f"{title}: notes"] = [{"note": note} for note in summary["notes"]]
    return tables


def render_explanations(result: dict[str, Any], explanations: list[Explanation], is_typed: bool) -> str:
    sections = [
        {
            **own.summary,
            "title": _name_example(own.summary),
            "prediction": _format_prediction(own.summary),
            "lists": _trim_lists(own.summary, is_typed),
            "picture": own.picture,
        }
        for own in explanations
    ]
    sizes = {"box_width": BOX_WIDTH, "box_height": BOX_HEIGHT}
    return render_page("explanation.html", result | sizes | {"sections": sections, "is_typed": is_typed})


def _name_example(summary: dict[str, Any]) -> str:
    name = f"{summary['src']} \u2192 {summary['dst']}" if "src" in summary else str(summary["id"])
    return f"{name} as of {summary['time']}" if "time" in summary else name


def _format_prediction(summary: dict[str, Any]) -> str:
    prediction = summary["prediction"]
    values = prediction if isinstance(prediction, list) else [prediction]
    return ", ".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in values) or "no class"


def _trim_lists(summary: dict[str, Any], is_typed: bool) -> dict[str, Rows]:
    """Returns the lists that have rows, without the columns that would tell a reader nothing."""
    lists = {}
    for name in _LISTS:
        rows = summary[name]
        if not rows:
            continue
        hidden = {"importance", "element", *(() if is_typed else (*_TYPES, "relation"))}
        keys = [key for key in rows[0] if key not in hidden and any(row[key] is not None for row in rows)]
        lists[name] = [{key: _format_cell(row, key) for key in keys} for row in rows]
    return lists


def _format_cell(row: dict[str, Any], key: str) -> Any:
    if key == "column" and row["element"] is not None:
        return f"{row['column']}[{row['element']}]"
    return str(row[key]) if key in _TEXTS and row[key] is not None else row[key]
