"""Times Latens's attention kernels beside FlashMLA and cuDNN (dense prefill), on the same GPU.

    python bench/attention.py build/latens --output-json bench/results/attention.json
    python bench/attention.py build/latens --shapes bench/sparse_shapes.tsv \\
        --output-json bench/results/sparse.json

The peers need a Hopper GPU and torch, and FlashMLA its package `flash_mla`. A peer that cannot run is
replaced by the table's column `peer_us`, if it has one, and marked as recorded. So is FlashMLA in the sparse
suites, which this script does not run it on.
"""

import importlib.util
import statistics
from pathlib import Path

from harness import Json, count, make_parser, run_for_json, save

PEERS = {
    "dense-decode": "FlashMLA",
    "dense-prefill": "cuDNN",
    "sparse-decode": "FlashMLA",
    "sparse-mixed": "FlashMLA",
    "sparse-prefill": "FlashMLA",
}


def sparse_shape_name(row: Json) -> str:
    context = f" of {row['context']:,}" if row["context"] else ""
    lists = f" / {row['ranks']}, {'masked' if row['masked'] else 'compacted'}" if row["ranks"] > 1 else ""
    return f"{row['heads']} heads, {row['batch'] * row['s_q']:,} × {row['top_k']:,}{context}{lists}"


def shape_name(row: Json) -> str:
    if "top_k" in row:
        return sparse_shape_name(row)
    context = f"{row['context']:,}" if row["context"] else "ragged"
    queries = f", {row['s_q']} queries" if row["context"] != row["s_q"] > 1 else ""
    return f"{row['heads']} heads, {row['batch']} × {context}{queries}{', paged' if row['paged'] else ''}"


def speedup(row: Json) -> float:
    """Sparse attention plans in every layer, so there the peer's planner counts too."""
    return float((row["peer_us"] + row.get("planner_us", 0)) / row["us"])


def add_peer(row: Json, measured_us: float | None) -> None:
    recorded_us = row.pop("recorded_us")
    if measured_us:
        row.update(peer_us=round(measured_us, 2), peer_source="measured")
    elif recorded_us:
        row.update(peer_us=recorded_us, peer_source="recorded")


def print_row(row: Json) -> None:
    line = f"{row['suite']:15}{shape_name(row):52}{row['backend']:10}{row['us']:9.1f}{row['floor_us']:10.1f}"
    if "peer_us" in row:
        line += f"{row['peer_us']:10.1f}{speedup(row):10.2f}  {PEERS[row['suite']]}, {row['peer_source']}"
    print(line, flush=True)


def print_summary(suite: str, rows: list[Json]) -> None:
    """Measured and recorded peers never share a mean."""
    for source in "measured", "recorded":
        if compared := [row for row in rows if row.get("peer_source") == source]:
            mean, worst = statistics.geometric_mean(map(speedup, compared)), min(compared, key=speedup)
            print(
                f"{suite}: {mean:.2f} times {PEERS[suite]} ({source}) as a geometric mean of {len(compared)} "
                f"rows; the worst is {speedup(worst):.2f}, at {shape_name(worst)}"
            )
    if alone := sum("peer_us" not in row for row in rows):
        print(f"{suite}: {PEERS[suite]} was neither run nor recorded for {alone} rows")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--shapes", type=Path, default=Path(__file__).with_name("shapes.tsv"), metavar="FILE")
    parser.add_argument("--num-iters", type=count, default=18, help="replays, of which the median counts")
    parser.add_argument("--no-peers", action="store_true", help="do not run the peers")
    options, flags = parser.parse_known_args()

    flags += [f"--shapes={options.shapes}", f"--num-iters={options.num_iters}"]
    results = run_for_json(options.program, "bench", "attention", *flags)
    print(
        f"{results['device']} reads {results['read_bandwidth'] / 1e9:.0f} GB/s "
        f"and multiplies at {results['product_rate'] / 1e12:.1f} TFLOP/s, which sets the limits.\n\n"
        f"{'suite':15}{'shape':52}{'kernels':10}{'us':>9}{'limit us':>10}{'peer us':>10}{'speed-up':>10}"
    )
    for row in results["rows"]:
        measured_us = None
        if not options.no_peers and importlib.util.find_spec("torch"):
            from attention_peers import time_peer  # the rest works without torch

            measured_us = time_peer(results["device"], row, options.num_iters)
        add_peer(row, measured_us)
        print_row(row)
    print()
    for suite in PEERS:
        print_summary(suite, [row for row in results["rows"] if row["suite"] == suite])
    save(options.output_json, results)


if __name__ == "__main__":
    main()
