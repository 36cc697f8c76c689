"""Values that release 0.1.0 stored still hit, and give the answers that computing them gives.

This writes the values:

    python tests/python/test_pool_upgrade.py BUILD_DIR_OF_THAT_RELEASE
"""

import json
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from integer_models import CONFIGS, write_checkpoint
from serving import Server

STORED = Path(__file__).with_name("pool_0.1.0.zip")
FLAGS = ["--device", "cpu", "--threads", 1, "--dtype", "float32", "--kv-cache-memory-bytes", "16M"]
PROMPT = [(7 * i * i + i // 3) % 61 + 3 for i in range(530)]


def start(build_dir, model, pool, role):
    transfer = json.dumps({"kv_role": role})
    return Server(build_dir, model, *FLAGS, "--kv-pool", f"file://{pool}", "--kv-transfer-config", transfer)


def probe(server, **fields):
    """A resend, a next turn and two forks. Returns the hits, and each reply's log-probabilities."""
    hits, logprobs = [], []
    for prompt in (PROMPT, [*PROMPT, 5, 6], [*PROMPT[:520], 2], [*PROMPT[:300], 2]):
        server.http.post("/reset_prefix_cache").raise_for_status()
        reply = server.complete(prompt, max_tokens=3, logprobs=0, return_tokens_as_token_ids=True, **fields)
        hits.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
        logprobs += reply["choices"][0]["logprobs"]["token_logprobs"]
    return hits, logprobs


@pytest.mark.parametrize("kind", CONFIGS)
def test_values_of_the_first_release_hit_as_they_did(build_dir, tmp_path, kind):
    with zipfile.ZipFile(STORED) as stored:
        stored.extractall(tmp_path / "pool")
        expected = json.loads(stored.comment)[kind]
    with start(
        build_dir, write_checkpoint(tmp_path / kind, kind), tmp_path / "pool", "kv_consumer"
    ) as server:
        hits, restored = probe(server)
        misses, computed = probe(server, cache_salt="cold")
    assert hits == expected and hits[0] == len(PROMPT) - 1 and not any(misses)
    assert restored == pytest.approx(computed, abs=1e-4)


def write_values(build_dir, folder):
    hits = {}
    for kind in CONFIGS:
        model = write_checkpoint(folder / kind, kind)
        with start(build_dir, model, folder / "pool", "kv_producer") as server:
            server.complete(PROMPT, max_tokens=1)
        with start(build_dir, model, folder / "pool", "kv_consumer") as server:
            hits[kind] = probe(server)[0]
    with zipfile.ZipFile(STORED, "w", zipfile.ZIP_DEFLATED) as stored:
        stored.comment = json.dumps(hits).encode()
        for value in sorted(folder.glob("pool/*/*.kv")):
            stored.write(value, value.relative_to(folder / "pool"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_values(Path(sys.argv[1]), Path(scratch))
