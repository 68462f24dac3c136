#!/usr/bin/env python3
"""Draws the ratios that `compare.py --json` saved, as an SVG bar chart on a logarithmic axis."""

import argparse
import json
import math
from html import escape
from pathlib import Path

from compare import Result

WIDTH, LEFT, RIGHT, TOP, ROW = 820, 290, 60, 52, 24
AHEAD, BEHIND, INK, GRID = "#2a7ab0", "#d9822b", "#24292f", "#d8dee4"


def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    style = f'text-anchor="{anchor}" font-weight="{weight}" fill="{INK}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def draw(results: list[Result]) -> str:
    powers = [math.log2(result.ratio) for result in results]
    low, high = min(-1, math.floor(min(powers))), max(1, math.ceil(max(powers)))

    def place(ratio: float) -> float:
        return LEFT + (math.log2(ratio) - low) / (high - low) * (WIDTH - LEFT - RIGHT - 20)

    references = list(dict.fromkeys(result.against for result in results))
    bottom = TOP + ROW * (len(references) + len(results))
    parts = [
        box(0, 0, WIDTH, bottom + 32, "white"),
        text(12, 22, "How many times faster or smaller tensor-core is", weight="bold"),
        text(12, 40, "Right of 1\u00d7 is ahead."),
    ]
    for power in range(low, high + 1):
        parts.append(box(place(2**power) - 0.5, TOP, 1, bottom - TOP, GRID))
        parts.append(text(place(2**power), bottom + 18, f"{2**power:g}\u00d7", "middle"))
    y = TOP
    for reference in references:
        parts.append(text(12, y + 17, f"Against: {reference}", weight="bold"))
        y += ROW
        for result in (result for result in results if result.against == reference):
            start, end = sorted((place(1), place(result.ratio)))
            parts += [
                text(24, y + 17, result.name),
                box(start, y + 5, max(end - start, 1), ROW - 10, AHEAD if result.ratio >= 1 else BEHIND),
                text(WIDTH - 12, y + 17, f"{result.ratio:.2f}\u00d7", "end"),
            ]
            y += ROW
    frame = f'viewBox="0 0 {WIDTH} {bottom + 32}" width="{WIDTH}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="the file that compare.py wrote")
    parser.add_argument("svg", type=Path, help="the file to write")
    options = parser.parse_args()
    try:
        suites = json.loads(options.json.read_text())
    except (OSError, ValueError) as error:
        parser.error(f"can't read {options.json}: {error}")
    # Growth is better when it is small, so it has no place on this axis.
    results = [Result(**row) for rows in suites.values() for row in rows if not row["growth"]]
    if not results:
        parser.error(f"{options.json} has no ratios to draw")
    options.svg.write_text(draw(results))


if __name__ == "__main__":
    main()
