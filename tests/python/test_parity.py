"""Every family gives the answers of transformers through the HTTP API, however the work is cut up."""

import json
import math
import statistics
import subprocess

import pytest
from oracle_models import COMPRESSED, FP8_CACHES, LATENT, MODELS, SPARSE, STEPS
from parity import AS_IDS, TOLERANCE, check, check_together, feed, least_memory, load_cases, short

pytestmark = pytest.mark.device
every_model = pytest.mark.parametrize("name", MODELS)


@every_model
def test_alone_and_in_a_crowd(serve, oracle, name):
    cases = load_cases(oracle / name)
    with serve(oracle / name, "--block-size", 16) as server:
        for label, case in cases.items():
            assert check(server, case, cache_salt=label) == 0
        chat = cases["chat"]
        fields = {"messages": chat["messages"], "max_tokens": STEPS, "temperature": 0} | AS_IDS
        assert server.post("/v1/chat/completions", **fields)["choices"][0]["token_ids"] == chat["output"]
        check_together(server, 2 * short(cases))


@every_model
@pytest.mark.parametrize("chunk, page", [(1, 64), (7, 16), (64, 64)])
def test_in_chunks(serve, oracle, name, chunk, page):
    cases = load_cases(oracle / name)
    chosen = [cases["len1"], cases["len70"], cases["chat"]] if chunk == 1 else short(cases)
    with serve(oracle / name, "--max-num-batched-tokens", chunk, "--block-size", page) as server:
        check_together(server, chosen)


@pytest.mark.parametrize("name", [name for name in LATENT if name not in SPARSE])
def test_a_context_longer_than_one_expanded_slice(serve, oracle, name):
    """A slice has four times the tokens of a step, so the last chunk's context takes two."""
    with serve(oracle / name, "--max-num-batched-tokens", 260, "--enforce-eager") as server:
        check(server, load_cases(oracle / name)["len1300"])


@every_model
def test_after_preemption(serve, oracle, build_dir, tmp_path, name):
    """The cache admits two requests at a time, and cannot hold both their replies."""
    flags = ["--block-size", "4", "--dtype", "float32"]
    command = [build_dir / "latens", "plan", oracle / name, "--device-memory", "8", *flags]
    subprocess.run([*command, "--output-json", tmp_path / "plan.json"], check=True, capture_output=True)
    plan = json.loads((tmp_path / "plan.json").read_text())
    page_bytes = plan["cache_bytes"] * 4 // plan["cache_tokens"]
    state_pages = math.ceil(plan["state_bytes"] / (page_bytes // 512 * 512))
    memory = (11 + 11 * plan["window_bytes"] // plan["token_bytes"] + 4 * state_pages) * page_bytes
    if name in COMPRESSED:  # whose pages are not of four tokens
        memory = least_memory(build_dir, oracle / name, [*flags, "--max-model-len", 32]) * 7 // 4
    with serve(oracle / name, *flags, "--max-model-len", 32, "--kv-cache-memory-bytes", memory) as server:
        for _ in range(20):  # until they have overlapped
            check_together(server, 6 * [load_cases(oracle / name)["len7"]])
            if server.metric("vllm:num_preemptions_total"):
                break
        assert server.metric("vllm:num_preemptions_total") > 0


@pytest.mark.parametrize("name, cache", FP8_CACHES)
def test_fp8_caches_round_alike_whole_and_after_a_hit(serve, oracle, name, cache):
    """Both read the rows as stored. They differ only where fp32 noise tips a rounding."""
    gaps = []
    with serve(oracle / name, "--kv-cache-dtype", cache) as server:
        for _, whole, stepwise in feed(server, short(load_cases(oracle / name))):
            pairs = zip(whole, stepwise, strict=True)
            gaps.append(statistics.mean(abs(max(a.values()) - max(b.values())) for a, b in pairs))
    assert min(gaps) < TOLERANCE and statistics.median(gaps) < 0.02


@pytest.mark.parametrize("name", ["llama", "deepseek_v2", "hy_v4"])
def test_the_reference_back_end(serve, oracle, device, name):
    if device != "cpu":
        pytest.skip("it runs on the CPU")
    with serve(oracle / name, "--attention-backend", "reference") as server:
        check(server, load_cases(oracle / name)["len50"])
        assert "attention back end reference" in server.log()
