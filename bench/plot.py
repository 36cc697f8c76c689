"""Redraws docs/reference/performance.svg from what bench/attention.py wrote to bench/results/attention.json.

For the sparse suites: --results bench/results/sparse.json --output docs/reference/sparse.svg
For bench/sparse_context.py, see that script.
"""

import argparse
import json
import math
from pathlib import Path

import matplotlib
from attention import PEERS, shape_name, speedup
from harness import Json
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

ROOT = Path(__file__).resolve().parents[1]
OURS, PEER, LIMIT, DENSE = "#1f6fb2", "#c3c7cc", "#b3261e", "#6b7178"
BAR = 0.38  # of a row's height


def group_rows(rows: list[Json]) -> dict[str, list[Json]]:
    """One panel for each head count of decode, and one for each other suite."""
    panels: dict[str, list[Json]] = {}
    for row in rows:
        if "top_k" in row and "peer_us" not in row:
            continue
        work = row["suite"].removeprefix("dense-").replace("-", " ").capitalize()
        if row["suite"].endswith("decode"):
            work += f", {row['heads']} heads"
        panels.setdefault(f"{work}, beside {PEERS[row['suite']]}", []).append(row)
    return panels


def draw_bar(axes: Axes, y: float, length: float, color: str, label: str) -> None:
    axes.barh(y, length, BAR, color=color)
    inside = color == PEER and length > 0.7  # a peer's label can be long
    x, align = (length - 0.012, "right") if inside else (length + 0.012, "left")
    axes.text(x, y, label, ha=align, va="center", fontsize=7)


def draw_panel(axes: Axes, title: str, rows: list[Json]) -> None:
    """Times span four orders of magnitude, so each row is scaled to its own longest."""
    for y, row in enumerate(rows):
        scale = max(row["us"], row["floor_us"], row.get("peer_us", 0))
        draw_bar(axes, y - BAR / 2, row["us"] / scale, OURS, f"{row['us']:,.1f}")
        axes.vlines(row["floor_us"] / scale, y - BAR, y + BAR, color=LIMIT, linewidth=1.5)
        if "peer_us" in row:
            note = " (recorded)" if row["peer_source"] == "recorded" else ""
            if planner_us := row.get("planner_us"):
                note = f" + {planner_us:g}{note}"
            draw_bar(axes, y + BAR / 2, row["peer_us"] / scale, PEER, f"{row['peer_us']:,.1f}{note}")
            axes.text(1.45, y, f"{speedup(row):.2f}×", ha="right", va="center", weight="bold")
    axes.set_title(title, loc="right", fontsize=10, weight="bold")
    axes.set_yticks(range(len(rows)), [shape_name(row) for row in rows])
    axes.set(xlim=(0, 1.46), ylim=(len(rows) - 0.5, -0.5), xticks=[], frame_on=False)
    axes.tick_params(length=0)


def draw_attention(results: Json) -> Figure:
    panels = group_rows(results["rows"])
    lines = math.ceil(len(panels) / 2)
    figure = Figure(figsize=(11, 0.9 + 3.9 * lines), layout="constrained")
    figure.suptitle(
        f"Microseconds for one attention call on {results['device']}\n"
        "Shapes are batch × context, or if sparse tokens × top-k. "
        "Each row has its own scale, and Latens's speed-up in bold."
    )
    for place, (title, rows) in enumerate(panels.items(), start=1):
        draw_panel(figure.add_subplot(lines, 2, place), title, rows)
    keys = [
        Patch(color=OURS, label="Latens"),
        Patch(color=PEER, label="Peer"),
        Line2D([], [], color=LIMIT, marker="|", markersize=10, linestyle="", label="Limit of the hardware"),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def draw_sparse_context(results: Json) -> Figure:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.add_subplot()
    contexts = [row["context"] / 1024 for row in results["rows"]]
    for attention, color in ("dense", DENSE), ("sparse", OURS):
        times = [row[f"{attention}_ms"] for row in results["rows"]]
        axes.plot(contexts, times, color=color, marker="o", markersize=4)
        end = (contexts[-1], times[-1])
        axes.annotate(f"{attention} {times[-1]:.2f}", end, (7, -3), textcoords="offset points", color=color)
    axes.set_title(
        f"One decode step on {results['device']}\n"
        f"DeepSeek-V3.2 cut to {results['layers']} layers, {results['batch_size']} requests on one prompt",
        loc="left",
    )
    axes.set_xticks(contexts, [f"{context:g}K" for context in contexts])
    axes.set(xlabel="Tokens of context", ylabel="Milliseconds", ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "bench/results/attention.json", metavar="FILE")
    parser.add_argument(
        "--output", type=Path, default=ROOT / "docs/reference/performance.svg", metavar="FILE"
    )
    options = parser.parse_args()
    # Text stays text, which keeps the file small, and the same results give the same bytes.
    matplotlib.rcParams.update({"font.size": 8.5, "svg.fonttype": "none", "svg.hashsalt": "latens"})
    results = json.loads(options.results.read_text())
    draw = draw_sparse_context if "layers" in results else draw_attention
    draw(results).savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
