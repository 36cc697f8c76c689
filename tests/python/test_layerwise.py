"""The bf16 and FP8 paths against transformers, block by block, with no token excused. See layerwise.py."""

import shutil

import gpu_rounding
import layerwise
import oracle_large
import planted_faults
import pytest
import torch
from bounds import FLOAT32, bounds_of
from oracle_models import FP8_CACHES, GROUPED, MODELS
from parity import AS_IDS, counters, drafting
from safetensors.torch import load_file, save_file
from traces import Trace

pytestmark = pytest.mark.device
SPECS = MODELS | GROUPED


@pytest.fixture
def measure(serve, oracle, device, tmp_path):
    """Serves a model in bf16, and returns what is beyond its bounds."""

    def run(name, cache, *flags, served=None, narrow=False):
        flags = ["--dtype", "bfloat16", "--kv-cache-dtype", cache, *SPECS[name]["flags"], *flags]
        flags += ["--max-num-batched-tokens", 288, "--trace-dir", tmp_path]
        with serve(served or oracle / name, *flags, env={"LATENS_WIDE_CPU": str(int(not narrow))}) as server:
            replies = layerwise.converse(server, 512, 300)
        bounds = bounds_of(name, "cuda" if narrow else device, cache)
        worst = layerwise.reference_of(oracle / name, *SPECS[name]["flags"][1:]).compare(
            Trace(tmp_path), replies, cache, bounds
        )
        print(name, cache, layerwise.summary(worst))
        return layerwise.failures(worst, bounds)

    return run


@pytest.mark.parametrize("name, cache", [*((name, "auto") for name in SPECS), *FP8_CACHES])
def test_every_block_and_choice(measure, fast_backend, name, cache):
    if fast_backend == "hopper" and 512 not in map(SPECS[name]["config"].get, ("kv_lora_rank", "head_dim")):
        pytest.skip("the Hopper back end serves latents of 512")
    if fast_backend == "hopper" and SPECS[name]["config"].get("qk_rope_head_dim") == 0 and cache != "auto":
        pytest.skip("with an FP8 cache the Hopper back end needs 64 rotated columns")
    assert not measure(name, cache, "--attention-backend", fast_backend)


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v3-packed", "deepseek_v3-fp8-to-int8", "qwen3"])
def test_with_the_narrow_products_of_the_cpu(measure, name):
    assert not measure(name, "auto", narrow=True)


@pytest.mark.parametrize("name, cache", [("deepseek_v3", "auto"), ("deepseek_v32", "fp8_ds_mla")])
def test_on_two_ranks(measure, name, cache):
    assert not measure(name, cache, "-tp", 2, "-dcp", 2, "--threads", 1)


@pytest.mark.parametrize(
    "name, weights", [("hy_v4", "fp8"), ("hy_v4", "int4"), ("kimi_k31", "fp8"), ("kimi_k31", "int4")]
)
def test_the_reference_converts_the_same_weights(serve, oracle, tmp_path, name, weights):
    """The composition test needs that only when a reply parts from the plain run, which is rare."""
    prompt = [*range(5, 29)]
    with serve(oracle / name, "--quantization", weights, "--trace-dir", tmp_path) as server:
        reply = layerwise.Reply.of(prompt, server.complete(prompt, max_tokens=1, logprobs=1, **AS_IDS))
    worst = layerwise.reference_of(oracle / name, weights).compare(
        Trace(tmp_path), [reply], "float32", FLOAT32
    )
    assert not layerwise.failures(worst, FLOAT32)


@pytest.mark.parametrize("name, k", [("hy_v4", 48), ("deepseek_v32", 60)])
def test_a_short_top_k_fails(measure, name, k):
    assert "position regret of inf" in str(measure(name, "fp8", "--hf-overrides", f'{{"index_topk": {k}}}'))


def test_a_wrong_scale_on_one_expert_fails(measure, oracle, tmp_path):
    name = "deepseek_v32-fp8"
    model = shutil.copytree(oracle / name, tmp_path / name)
    weights = load_file(model / "model.safetensors")
    weights["model.layers.1.mlp.experts.5.down_proj.weight_scale_inv"] *= 1.2
    save_file(weights, model / "model.safetensors")
    assert any("gain" in line and "expert 5" in line for line in measure(name, "auto", served=model))


def test_drafts_and_a_restore(serve, oracle, device, tmp_path):
    """The restored rows go to pages that held another request's."""
    name, prompt = "dense-mtp", [5 + 7 * i * i % 499 for i in range(270)]
    flags = ["--dtype", "bfloat16", "--kv-offloading-size", 0.25, "--trace-dir", tmp_path, *drafting("mtp")]
    replies = []
    with serve(oracle / name, *flags) as server:
        for tokens in prompt[:4], prompt, prompt[::-1], prompt + prompt[:100]:
            reply = server.complete(tokens, max_tokens=12, logprobs=5, ignore_eos=True, **AS_IDS)
            replies.append(layerwise.Reply.of(tokens, reply))
            server.wait_for_metric("latens:kv_cache_pages_in_use", 0)
            server.settle_pool()
            server.http.post("/reset_prefix_cache").raise_for_status()
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256 and counters(server)[2]
    bounds = bounds_of(name, device, "auto")
    worst = layerwise.reference_of(oracle / name).compare(Trace(tmp_path), replies, "auto", bounds)
    print(layerwise.summary(worst))
    assert not layerwise.failures(worst, bounds)


@pytest.mark.parametrize("name, kind", [("deepseek_v4", "error"), ("deepseek_v41", "position regret")])
def test_rounding_alone_explains_the_wide_bounds_of_a_gpu(oracle, name, kind):
    bound = bounds_of(name, "cuda", "auto")[kind]
    assert bound / 4 < gpu_rounding.worst_measures(oracle / name, seed=0)[kind] < bound


def test_every_planted_fault_still_has_its_place():
    for fault in planted_faults.FAULTS:
        assert (planted_faults.ROOT / "src" / fault.file).read_text().count(fault.right) == 1, fault.name


def test_the_reference_for_large_checkpoints_equals_the_oracle(oracle):
    tokens = torch.arange(5, 45)[None]
    for name in "kimi_k25", "deepseek_v32-fp8":
        with torch.no_grad():
            logits = layerwise.Reference(oracle / name, load=oracle_large.load).model(tokens).logits
            assert torch.equal(logits, layerwise.reference_of(oracle / name).model(tokens).logits)


def test_a_trace_changes_no_answer(serve, oracle, tmp_path):
    """Its copies come between kernels that may otherwise overlap, and so could hide a race."""
    replies = []
    for flags in [], ["--trace-dir", tmp_path]:
        with serve(oracle / "deepseek_v32-fp8", "--dtype", "bfloat16", *flags) as server:
            replies.append(server.complete([*range(5, 305)], max_tokens=24, logprobs=5, ignore_eos=True))
    assert replies[0]["choices"] == replies[1]["choices"]
