"""Draws the results of `bench.compare`: python -m bench.chart RESULTS.json CHART.png"""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.measure import ETL_DIVISOR

RESULT_VERSION = 1
_LABELS = {"lockstep": "Lockstep", "openvino": "OpenVINO", "llama.cpp": "llama.cpp"}
_TITLES = {"etl": f"etl at 1/{ETL_DIVISOR}"}


def draw(result: dict[str, Any], path: Path) -> None:
    if result.get("version") != RESULT_VERSION:
        sys.exit(f"The results have version {result.get('version')}, not {RESULT_VERSION}.")
    workloads = result["workloads"]
    figure = Figure(figsize=(max(7, 2.8 * len(workloads)), 3.8), dpi=130, layout="constrained")
    shortened = f", lengths divided by {result['divisor']}" * (result["divisor"] > 1)
    figure.suptitle(f"{Path(result['model']).name} on {result['machine']}{shortened}", wrap=True)
    figure.supylabel("Tokens a second", size=10)
    figure.supxlabel("Bars: median of the rounds. Whiskers: least to greatest.", size=9)
    panels = figure.subplots(1, len(workloads), squeeze=False)[0]
    for axes, (name, standing) in zip(panels, workloads.items(), strict=True):
        axes.set_title(_TITLES.get(name, name), size=11)
        _panel(axes, standing, result["contenders"])
    figure.savefig(path)


def _panel(axes: Axes, standing: dict[str, Any], about: dict[str, Any]) -> None:
    for name, speeds in standing["speeds"].items():
        middle = median(speeds)
        bar = axes.bar(
            _LABELS[name] + "\n(AMX)" * bool(about[name].get("amx")),
            middle,
            yerr=[[middle - min(speeds)], [max(speeds) - middle]],
            color="#1f6fb2" if name == "lockstep" else "#a9b1b8",
            capsize=3,
        )
        axes.bar_label(bar, [f"{middle:,.{int(middle < 100)}f}"], padding=2, size=9)
    ceiling = standing["ceiling"]
    axes.axhline(ceiling, color="#555", linestyle="--", linewidth=1)
    label = f"all of the {standing['bound']}"
    axes.text(1, ceiling, label, transform=axes.get_yaxis_transform(), ha="right", va="bottom")
    axes.margins(y=0.12)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(json.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2]))
