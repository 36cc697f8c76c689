"""`latens bench store`, on a folder and on a real Redis."""

import json
import subprocess

import pytest
from redis_server import RedisServer
from serving import PATIENCE


@pytest.fixture
def bench(build_dir, tmp_path):
    def run(url):
        command = [build_dir / "latens", "bench", "store", "--kv-pool", url, "--num-values", "8"]
        command += ["--num-iters", "1", "--output-json", tmp_path / "times.json"]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)

    return run


def check_report(done, tmp_path, tier):
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "times.json").read_text())
    assert (report["tier"], report["values"], report["value_bytes"]) == (tier, 8, 294912)
    share = report["plain_read"]["seconds"] / report["get"]["seconds"]
    assert report["share_of_plain"] == pytest.approx(share, abs=1e-3)


def test_a_folder_is_timed_and_left_empty(bench, tmp_path):
    check_report(bench((tmp_path / "pool").as_uri()), tmp_path, "file")
    assert not list(tmp_path.rglob("*.kv"))


def test_redis_is_timed_and_left_as_it_was(bench, tmp_path):
    with RedisServer(password="p@ss/word") as redis:
        redis.set("other", b"\r\n\0")
        check_report(bench(redis.url), tmp_path, "redis")
        assert {key: redis.get(key) for key in redis.list_keys()} == {"other": b"\r\n\0"}


def test_a_store_that_is_too_small_gives_no_figures(bench, tmp_path):
    done = bench((tmp_path / "pool").as_uri() + "?size=1M")
    assert (done.returncode, done.stdout) == (1, "")
    assert "lower --num-values" in done.stderr
    assert not list(tmp_path.rglob("*.kv"))
