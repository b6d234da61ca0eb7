"""A diagnosis as one HTML file. It has no script and fetches nothing, and the template escapes all text."""

import base64
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Rows = list[dict[str, Any]]
_MAX_POINTS = 1000
_COLOR = "#1f6feb"


def _render_plot(title: str, x_label: str, draw: Callable[[Any], Any]) -> dict[str, str]:
    figure = Figure((4.6, 3), layout="constrained")
    image = io.BytesIO()
    axes = figure.subplots()
    draw(axes)
    axes.set_xlabel(x_label)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return {"title": title, "svg": base64.b64encode(image.getvalue()).decode()}


def _plot_curve(rows: Rows, x: str, y: str, title: str, log: bool = False) -> list[dict[str, str]]:
    """Returns one plot, or none if there are no rows. A long curve is drawn as the means of runs of its points."""

    def draw(axes: Any) -> None:
        runs = np.array_split(np.array([[row[x], row[y]] for row in rows]), min(len(rows), _MAX_POINTS))
        points = np.stack([run.mean(0) for run in runs])
        axes.plot(*points.T, color=_COLOR, marker="o" if len(rows) < 40 else None, markersize=3)
        axes.set_yscale("log" if log and (points[:, 1] > 0).all() else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    return [_render_plot(title, x, draw)] if rows else []


def _plot_accuracy(rows: Rows, x_label: str) -> list[dict[str, str]]:
    def draw(axes: Any) -> None:
        bars = axes.bar([f"{row['from']:g}+" for row in rows], [row["accuracy"] for row in rows], color=_COLOR)
        axes.bar_label(bars, [f"n={row['nodes']:,}" for row in rows], fontsize=7)
        axes.set_ylim(0, 1.08)

    return [_render_plot(f"Validation accuracy by {x_label}", x_label, draw)] if rows else []


def render_report(diagnosis: dict[str, Any], history: Rows, validation: Rows, metric: str) -> str:
    """Returns the HTML for what `diagnose` has measured, and for the run's two logs."""
    sections = {
        "Learning": _plot_curve(history, "step", "loss", "Training loss")
        + _plot_curve(validation, "step", metric, f"Validation {metric}"),
        "Smoothing": _plot_curve(diagnosis["layers"], "layer", "dirichlet_energy", "Dirichlet energy", log=True)
        + _plot_curve(diagnosis["layers"], "layer", "effective_rank", "Effective rank", log=True),
        "Reach": _plot_curve(
            diagnosis["distances"], "distance", "sensitivity", "Sensitivity to one node's features", log=True
        )
        + _plot_curve(diagnosis["distances"], "distance", "share", "Share of all the sensitivity"),
        "Errors": _plot_accuracy(diagnosis["accuracy_by_degree"], "degree")
        + _plot_accuracy(diagnosis["accuracy_by_local_homophily"], "local homophily"),
    }
    templates = Environment(loader=PackageLoader("launch.analysis", "."), autoescape=True, undefined=StrictUndefined)
    return templates.get_template("report.html").render(diagnosis, sections=sections)
