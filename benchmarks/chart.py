"""Draws the output rates in a `serving.py --json` report.

python benchmarks/chart.py REPORT.json > docs/images/throughput.svg
"""

import json
import sys
from html import escape
from pathlib import Path

WIDTH, LEFT, BAR, LONGEST = 720, 250, 20, 410

report = json.loads(Path(sys.argv[1]).read_text())
rates = {row: each["median"] for row, each in report["rows"].items() if "tokens/s" in row}
scale = LONGEST / max(value for servers in rates.values() for value in servers.values())
title = f"Output tokens a second, prompts of {report['prompt_tokens']:,} tokens"
shapes, y = [f'<text x="16" y="26" font-weight="600">{title}</text>'], 44
for row, servers in rates.items():
    shapes.append(f'<text x="16" y="{y + 14}" font-weight="600">{row.split(", ")[1]}</text>')
    for name, value in servers.items():
        colour, length = "#0f766e" if name.startswith("cagserver") else "#b8bcc2", value * scale
        shapes += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y + 2}" width="{length:.0f}" height="16" fill="{colour}"/>',
            f'<text x="{LEFT + length + 6:.0f}" y="{y + 14}">{value:,.0f}</text>',
        ]
        y += BAR
    y += BAR // 2
print(
    f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 4}" '
    'font-family="sans-serif" font-size="13" fill="#1f2328">',
    '<rect width="100%" height="100%" fill="#fff"/>',
    *shapes,
    "</svg>",
    sep="\n",
)
