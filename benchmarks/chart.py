"""Draws the measurements that compare.py wrote with --json, as SVG on standard output."""

import json
import sys
from html import escape
from pathlib import Path
from statistics import median

LABELS, UNIT, ROW, TOP = 230, 130, 34, 44  # pixels; a UNIT is the speed of the fastest peer
OURS, THEIRS, INK = "#2f81f7", "#9198a1", "#768390"  # legible on light and dark pages


def text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{INK}">{escape(content)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.0f}" height="11" rx="2" fill="{colour}"/>'


def main() -> None:
    rows = {name: runs for path in sys.argv[1:] for name, runs in json.loads(Path(path).read_text()).items()}
    shapes = [bar(LABELS, 12, 11, OURS), text(LABELS + 16, 22, "expertmesh, through HTTP")]
    shapes += [bar(LABELS + 200, 12, 11, THEIRS), text(LABELS + 216, 22, "fastest peer (tokens a second)")]
    right = LABELS + 420
    for index, (name, runs) in enumerate(sorted(rows.items())):
        ours = median(runs.pop("expertmesh"))
        theirs, y = max(map(median, runs.values())), TOP + index * ROW
        end = LABELS + UNIT * ours / theirs
        right = max(right, end + 110)
        shapes += [text(LABELS - 10, y + 16, name, "end")]
        shapes += [
            bar(LABELS, y, end - LABELS, OURS),
            text(end + 6, y + 10, f"{ours:.0f} ({ours / theirs:.1f}x)"),
        ]
        shapes += [bar(LABELS, y + 13, UNIT, THEIRS), text(LABELS + UNIT + 6, y + 24, f"{theirs:.0f}")]
    size = f'width="{right:.0f}" height="{TOP + len(rows) * ROW}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">')
    print(*shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
