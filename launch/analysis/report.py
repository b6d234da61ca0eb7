"""A diagnosis as one HTML file. It has no script and fetches nothing, and the template escapes all text."""

import base64
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from launch.analysis.findings import Rows
from launch.analysis.pages import render_page

Plots = list[dict[str, str]]
"""One plot, or none where there is nothing to draw."""

_MAX_POINTS = 1000
_LOG_RANGE = 100  # An axis is logarithmic only if its values span this factor.
_COLOR = "#1f6feb"
_GREY = "#818b98"


def _render_plot(title: str, x_label: str, draw: Callable[[Any], Any]) -> dict[str, str]:
    figure = Figure((4.6, 3), layout="constrained")
    image = io.BytesIO()
    axes = figure.subplots()
    axes.ticklabel_format(useOffset=False, scilimits=(-4, 7))
    axes.locator_params(axis="x", nbins=5)
    draw(axes)
    axes.set_xlabel(x_label)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return {"title": title, "svg": base64.b64encode(image.getvalue()).decode()}


def _plot_curve(rows: Rows, x: str, y: str, title: str, log: bool = False) -> Plots:
    """A long curve is drawn as the means of runs of its points."""

    def draw(axes: Any) -> None:
        runs = np.array_split(np.array([[row[x], row[y]] for row in rows]), min(len(rows), _MAX_POINTS))
        steps, values = np.stack([run.mean(0) for run in runs]).T
        axes.plot(steps, values, color=_COLOR, marker="o" if len(rows) < 40 else None, markersize=3)
        if log and 0 < _LOG_RANGE * values.min() <= values.max():
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))

    return [_render_plot(title, x, draw)] if rows else []


def _plot_bins(rows: Rows, key: str, title: str, bin_label: str) -> Plots:
    """The bars lie flat, so that each has a line of its own for its range and its count."""

    def draw(axes: Any) -> None:
        values = [row[key] for row in rows]
        bars = axes.barh(range(len(rows)), values, color=_COLOR, tick_label=list(map(_name_bin, rows)))
        counts = [f"n={row.get('nodes', row.get('examples')):,}" for row in rows]
        font_size = min(9, 130 / len(rows))
        axes.bar_label(bars, counts, fontsize=font_size - 1, padding=3)
        axes.tick_params(axis="y", labelsize=font_size)
        axes.set(xlim=(0, 1.25 * max(values) or 1), ylim=(max(len(rows), 4) - 0.4, -0.6), ylabel=bin_label)
        if key != "mae":  # The others are shares.
            axes.set_xticks([tick for tick in axes.get_xticks() if tick <= min(1.001, axes.get_xlim()[1])])

    return [_render_plot(title, key, draw)] if rows else []


def _name_bin(row: dict[str, Any]) -> str:
    low, high = row["from"], row["to"]
    if isinstance(low, float):
        return f"{low:g}\u2013{high:g}"
    return f"{low:,}" if high == low + 1 else f"{low:,}\u2013{high - 1:,}"


def _plot_against_diagonal(rows: Rows, x: str, y: str, title: str) -> Plots:
    """A point's area shows how many examples it stands for."""

    def draw(axes: Any) -> None:
        xs, ys, counts = (np.array([row[key] for row in rows]) for key in (x, y, "examples"))
        ends = [min(xs.min(), ys.min()), max(xs.max(), ys.max())]
        axes.plot(ends, ends, color=_GREY, linestyle="--", linewidth=1)
        axes.scatter(xs, ys, 6 + 50 * counts / counts.max(), color=_COLOR)
        axes.set_ylabel(y)

    return [_render_plot(title, x, draw)] if rows else []


def _plot_errors(rows: Rows) -> Plots:
    def draw(axes: Any) -> None:
        bounds = [rows[0]["from"], *(row["to"] for row in rows)]
        axes.stairs([row["examples"] for row in rows], bounds, fill=True, color=_COLOR)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylabel("examples")

    return [_render_plot("Errors", "prediction \u2212 label", draw)] if rows else []


def render_report(diagnosis: dict[str, Any], history: Rows, validation: Rows, metric: str, has_pairs: bool) -> str:
    """Returns the HTML for what `diagnose` has measured, and for the run's two logs."""
    layers, distances = diagnosis["layers"], diagnosis["distances"]
    degree = "lesser degree of the two ends" if has_pairs else "degree"
    calibration = f"Calibration: the expected error is {diagnosis.get('calibration_error', 0):.1%}"
    sections = {
        "Learning": [
            *_plot_curve(history, "step", "loss", "Training loss"),
            *_plot_curve(validation, "step", metric, f"Validation {metric}"),
        ],
        "Smoothing": [
            *_plot_curve(layers, "layer", "dirichlet_energy", "Dirichlet energy", log=True),
            *_plot_curve(layers, "layer", "effective_rank", "Effective rank", log=True),
        ],
        "Reach": [
            *_plot_curve(distances, "distance", "sensitivity", "Sensitivity to one node's features", log=True),
            *_plot_curve(distances, "distance", "share", "Share of all the sensitivity"),
        ],
        "Validation errors": [
            *_plot_bins(diagnosis["accuracy_by_degree"], "accuracy", "Accuracy by degree", degree),
            *_plot_bins(diagnosis["accuracy_by_local_homophily"], "accuracy", "Accuracy by homophily", "homophily"),
            *_plot_against_diagonal(diagnosis.get("calibration", []), "probability", "frequency", calibration),
            *_plot_against_diagonal(
                diagnosis.get("labels_by_prediction", []),
                "prediction",
                "label",
                "Means in each tenth of the predictions",
            ),
            *_plot_errors(diagnosis.get("errors", [])),
            *_plot_bins(diagnosis.get("error_by_degree", []), "mae", "Mean absolute error by degree", degree),
            *_plot_bins(diagnosis.get("ranks", []), "share", "Ranks of the held-out edges", "rank"),
            *_plot_bins(diagnosis.get("mrr_by_degree", []), "mrr", "Mean reciprocal rank by degree", degree),
        ],
    }
    return render_page("report.html", {"confusions": []} | diagnosis | {"sections": sections})
