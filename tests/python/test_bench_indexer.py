"""`latens bench indexer` runs, and refuses shapes that make no sense. No time is judged."""

import json
import subprocess

import pytest


def bench(build_dir, *flags):
    command = [build_dir / "latens", "bench", "indexer", "--device=cpu", "--num-iters=1", *flags]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_reports_the_keys_that_it_read(build_dir, tmp_path):
    shape = ["--batch-size=2", "--input-len=3", "--context-len=300", "--heads=4", "--top-k=50"]
    result = bench(build_dir, *shape, "--output-json", tmp_path / "result.json")
    assert result.returncode == 0, result.stderr
    assert "2 x 3 queries of 4 heads keep 50 of 300 keys" in result.stdout
    assert json.loads((tmp_path / "result.json").read_text())["key_bytes"] == 2 * 300 * 132


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--kv-cache-dtype=int4"], "--kv-cache-dtype must be"),
        (["--block-size=48"], "power of two"),
        (["--input-len=9", "--context-len=8"], "at most --context-len"),
        (["--batch-size=65536"], "--batch-size times --context-len"),
    ],
)
def test_a_bad_shape_is_refused(build_dir, flags, message):
    result = bench(build_dir, *flags)
    assert result.returncode == 1 and message in result.stderr
