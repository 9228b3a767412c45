#!/usr/bin/env python3
"""Draws saved outputs of compare.py side by side, each for the placement that has the most rows.

Run it with the Python of the peers' venv.

usage: plot.py OUT.svg TABLE...
"""

import sys
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes

LINES = {
    "collectix": ("collectix", "C3"),
    "openmpi": ("Open MPI", "C0"),
    "mpich": ("MPICH", "C2"),
    "intel": ("Intel MPI", "C1"),
    "gloo": ("Gloo", "C7"),
}


def spell(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size / 1024**power:g} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def draw(axes: Axes, table: str) -> None:
    title, heads, *lines, _ = table.splitlines()
    rows = [dict(zip(heads.split(), line.split(), strict=True)) for line in lines]
    placements = [row["cores"] for row in rows]
    placement = max(sorted(set(placements)), key=placements.count)
    rows = [row for row in rows if row["cores"] == placement]
    sizes = [int(row["bytes"]) for row in rows]
    for name, (label, colour) in LINES.items():
        if name in rows[0]:
            axes.loglog(sizes, [float(row[name]) for row in rows], "o-", color=colour, label=label)
    axes.set(title=f"{title.partition(':')[0]}, {placement}", ylabel="µs a call (lower is better)")
    axes.set_xticks(sizes, list(map(spell, sizes)), rotation=45)
    axes.minorticks_off()
    axes.legend()


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    tables = [Path(name).read_text() for name in sys.argv[2:]]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "collectix"})
    figure, panels = pyplot.subplots(
        1, len(tables), figsize=(5 * len(tables), 4), squeeze=False, layout="tight"
    )
    for axes, table in zip(panels[0], tables, strict=True):
        draw(axes, table)
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
