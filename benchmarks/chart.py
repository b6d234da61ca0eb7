"""Prints what `benchmarks.steps format=json` wrote to a file, and draws it: `python -m benchmarks.chart FILE SVG`."""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from launch import console

TITLES = {
    "sampling": "Sampling",
    "sage": "SAGE step",
    "gcn": "GCN step",
    "gat": "GAT step",
    "rgcn": "R-GCN step",
    "links": "Link-prediction step",
}
SYSTEMS = {
    "ours": ("unified-gnn", "#1f6feb"),
    "pyg": ("PyG", "#afb8c1"),
    "graphbolt": ("GraphBolt", "#8c959f"),
    "dgl": ("DGL", "#57606a"),
}

if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    console.report(results, "table")
    figure = Figure((7, 5.6), layout="constrained")
    rows = {key: [name for name in SYSTEMS if name in result["ms"]] for key, result in results.items()}
    panels = figure.subplots(len(rows), squeeze=False, height_ratios=list(map(len, rows.values())))[:, 0]
    for axes, (key, names) in zip(panels, rows.items(), strict=True):
        times = [results[key]["ms"][n] for n in names]
        (labels, colors) = zip(*(SYSTEMS[n] for n in names), strict=True)
        notes = [f"{times[0]:,.0f} ms", *(f"{ms:,.0f} ms, {ms / times[0]:.1f} times ours" for ms in times[1:])]
        axes.bar_label(axes.barh(labels, times, color=colors), notes, padding=4, fontsize=9)
        axes.set(xlim=(0, 1.45 * max(times)), xticks=[], frame_on=False, yinverted=True)
        axes.set_title(TITLES[key], loc="left", fontsize=10, fontweight="bold", pad=2)
        axes.tick_params(length=0, labelsize=9)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(sys.argv[2], metadata={"Date": None})
