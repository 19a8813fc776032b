"""usage: chart.py TABLE.md CHART.svg

Draws the speed-ups in run.py's GPU table, or in a page that holds it.
"""

import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from cases import GPU_CASES


def draw(markdown: str, file: Path) -> None:
    table = next(part for part in markdown.split("\n\n") if "| LibTorch's fastest, ms |" in part)
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()]
    column = next(row.index("Speed-up") for row in rows if "Speed-up" in row)
    speed_ups = {GPU_CASES[row[0]].label: float(row[column]) for row in rows if row[0] in GPU_CASES}
    labels = sorted(filter(None, speed_ups), key=speed_ups.__getitem__)

    figure = Figure(figsize=(8, 0.8 + 0.24 * len(labels)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(labels, [speed_ups[label] for label in labels], color="#2b6cb0"), fmt="%.2f", padding=3)
    axes.axvline(1, color="#c05621", linestyle="--")
    axes.set_xlabel("Forward plus backward: speed-up over LibTorch's fastest kernel (dashed)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1, y=0.02)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "heddle"}):
        figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(Path(sys.argv[1]).read_text(), Path(sys.argv[2]))
