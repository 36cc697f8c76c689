"""Layers with a sliding window free their rows behind it, and keep their prefix hits."""

import json
import shutil
import subprocess

import pytest
from parity import AS_IDS, TOLERANCE, check, load_cases

pytestmark = pytest.mark.device
LAYER_BYTES = 2 * 64 * 4  # of a token in qwen3-windows, three of whose four layers slide


def test_the_plan_counts_windowed_layers_apart(build_dir, oracle, tmp_path):
    command = [build_dir / "latens", "plan", oracle / "qwen3-windows", "--dtype", "float32"]
    command += ["--device-memory", "8", "--output-json", tmp_path / "plan"]
    assert "last 20 tokens" in subprocess.check_output(command, text=True)
    plan = json.loads((tmp_path / "plan").read_text())
    assert [plan["token_bytes"], plan["window_bytes"], plan["window_tokens"]] == [
        LAYER_BYTES,
        3 * LAYER_BYTES,
        20,
    ]


def test_a_cache_too_small_for_every_row_serves_and_hits(serve, oracle):
    """The prompt's rows would take two and a half times the cache."""
    cases = load_cases(oracle / "qwen3-windows")
    case, flags = cases["len1300"], ["--block-size", 16, "--prefix-cache-retention-interval", 512]
    flags += ["--max-model-len", 1400, "--kv-cache-memory-bytes", 2080 * LAYER_BYTES]

    def hit(shared, then):
        reply = server.complete(case["prompt"][:shared] + 5 * [then], max_tokens=1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serve(oracle / "qwen3-windows", *flags) as server:
        assert check(server, case, count=2) == 0
        assert check(server, case, count=2) == 1299
        assert check(server, case, given=3) == 1301
        assert [hit(600, 3), hit(600, 4)] == [512, 600]
        assert check(server, case, given=3) == 1302
        assert server.metric("latens:prefix_cache_missed_tokens_total", reason="no_state") == 88
        server.wait_for_metric("latens:kv_cache_pages_in_use", 0)


def test_every_layer_may_slide(serve, oracle, tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = shutil.copytree(oracle / "qwen2-windows", tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"max_window_layers": 0}
    prompt = load_cases(model)["len70"]["prompt"]
    for window in (1, 9):
        (model / "config.json").write_text(json.dumps(config | {"sliding_window": window}))
        peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        expected = peer(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max(0)
        with serve(model, "--max-num-batched-tokens", 16) as server:
            for cached in (0, 69):
                reply = server.complete(prompt, max_tokens=1, logprobs=1, **AS_IDS)
                choice = reply["choices"][0]
                assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
                assert choice["token_ids"] == [expected.indices.item()]
                assert abs(choice["logprobs"]["token_logprobs"][0] - expected.values.item()) < TOLERANCE
