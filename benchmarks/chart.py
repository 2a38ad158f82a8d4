"""Draw the results: `python -m benchmarks.chart RESULTS.jsonl PICTURE.png`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.tasks import TASKS

_TRAINERS = {
    "gpu": ("embedgpu, GPU", "#2a6fbb", "o"),
    "cpu": ("embedgpu, CPU", "#3a9b6e", "s"),
    "pytorch": ("PyTorch, GPU", "#d9730d", "^"),
    "starspace": ("StarSpace", "#666666", "D"),
}


def draw(results: Path, picture: Path) -> None:
    rows = [json.loads(line) for line in results.read_text().splitlines() if line.startswith("{")]
    figure = Figure((11, 4.6), dpi=100, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key, title in zip(panels, ("loop_s", "command_s"), ("Training loop", "Whole command"), strict=True):
        for trainer, (label, colour, marker) in _TRAINERS.items():
            if own := [row for row in rows if row.get("trainer") == trainer and "command_s" in row]:
                places = [list(TASKS).index(row["task"]) for row in own]
                axes.scatter([row[key] for row in own], places, color=colour, marker=marker, label=label, zorder=2)
        axes.set(title=title, xscale="log", xlabel="seconds; further left is faster")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_yticks(range(len(TASKS)), list(TASKS))
        axes.grid(color="#e4e4e4")
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(_TRAINERS))
    figure.savefig(picture)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]))
