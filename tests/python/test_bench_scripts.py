"""The scripts of bench/ run, and report what they measured. No time is judged."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import toy_model

BENCH = Path(__file__).resolve().parents[2] / "bench"


def run(script, *arguments):
    return subprocess.run(
        [sys.executable, BENCH / script, *map(str, arguments)], capture_output=True, text=True
    )


def measure(script, build_dir, folder, *arguments):
    """What the script printed, and its JSON."""
    path = folder / "results.json"
    result = run(script, build_dir / "latens", *arguments, "--num-iters", 1, "--output-json", path)
    assert result.returncode == 0, result.stderr
    return result.stdout, json.loads(path.read_text())


def test_recorded_peers_are_marked_in_the_table_and_the_plot(build_dir, tmp_path):
    shapes, plot = tmp_path / "shapes.tsv", tmp_path / "plot.svg"
    rows = [
        "suite heads batch s_q context peer_us attended peer_planner_us",
        "dense-decode 2 1 2 64 25.5 all 9",
        "dense-prefill 2 1 8 8 -",
        "sparse-mixed 2 3 1 64 7.5 10 9",
    ]
    shapes.write_text("\n".join(rows).replace(" ", "\t"))
    text, results = measure(
        "attention.py", build_dir, tmp_path, "--shapes", shapes, "--no-peers", "--device=cpu"
    )
    assert "FlashMLA (recorded)" in text and "cuDNN was neither run nor recorded for 1 rows" in text
    assert [row.get("peer_source") for row in results["rows"]] == ["recorded", None, "recorded"]

    result = run("plot.py", "--results", tmp_path / "results.json", "--output", plot)
    assert result.returncode == 0, result.stderr
    labels = set(ElementTree.parse(plot).getroot().itertext())
    assert {"25.5 (recorded)", "2 heads, 1 × 64, 2 queries", "2 heads, 1 × 8"} <= labels
    assert {"7.5 + 4 (recorded)", "2 heads, 3 × 10 of 64"} <= labels


def test_serving_times_both_ways(build_dir, tmp_path, toy_checkpoint):
    workload = ["--batch-size", 3, "--output-len", 4, "--load-format=dummy"]
    _, results = measure("serving.py", build_dir, tmp_path, toy_checkpoint, *workload, *toy_model.FLAGS)
    (offline,), (http,) = results["offline_latencies"], results["http_latencies"]
    assert abs(offline * (1 + results["http_cost"]) / http - 1) < 1e-6


def test_a_refused_request_is_not_timed(build_dir, toy_checkpoint):
    flags = ["--num-iters", 1, "--input-len", 600, *toy_model.FLAGS, "--max-model-len", 512]
    result = run("startup.py", build_dir / "latens", "--model", toy_checkpoint, *flags)
    assert "First token" in result.stdout and "serve" not in result.stdout
    assert result.returncode == 1 and "a request failed" in result.stderr
