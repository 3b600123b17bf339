"""Draws placement rates side by side: `python -m bench.chart RESULTS.json > docs/images/placement.svg`.

The file is a list of rows with `workload` and `per_second`: for each workload, Nomad's row and then Steppe's.
"""

import json
import sys
from pathlib import Path

LEFT, BARS, ROW = 80, 480, 46
SYSTEMS = (("Nomad 1.3.14", "#8a9099"), ("Steppe", "#2f8f6b"))


def chart(rows: list[dict]) -> str:
    top = max(row["per_second"] for row in rows)
    parts = ['<text x="8" y="22" font-weight="bold">Allocations placed per second</text>']
    for side, (name, colour) in enumerate(SYSTEMS):
        parts.append(f'<text x="{420 + 120 * side}" y="22" fill="{colour}">■ {name}</text>')
    for number, row in enumerate(rows):
        line, side = divmod(number, 2)
        y, width = 40 + line * ROW + side * 18, max(BARS * row["per_second"] / top, 1)
        if not side:
            parts.append(f'<text x="8" y="{y + 22}">{row["workload"]}</text>')
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="16" fill="{SYSTEMS[side][1]}"/>')
        parts.append(f'<text x="{LEFT + width + 6:.0f}" y="{y + 13}">{row["per_second"]:,.0f}</text>')
    size = f'width="640" height="{44 + len(rows) // 2 * ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_text())))
