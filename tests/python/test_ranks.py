"""Real processes under MPI give the answers of transformers, and the prefix hits of one rank."""

import pytest
from oracle_models import HYBRID, MODELS
from parity import check, check_together, load_cases

pytestmark = pytest.mark.device
INTERLEAVE = "--cp-kv-cache-interleave-size"
LAYOUTS = {
    "llama": ["-tp 2", "-tp 4 -dcp 2 {i} 16", "-tp 3", "-pp 2 -tp 2"],
    "qwen2": ["-tp 4 -dcp 2"],
    "qwen3": ["-tp 2 -pp 2"],
    "qwen2-odd": ["-tp 2 -dcp 2", "-tp 4 -dcp 4 {i} 16"],
    "qwen3-windows": ["-tp 3 -dcp 3", "-pp 3"],
    "deepseek_v2": ["-tp 2 -dcp 2", "-tp 3 -dcp 3 -ep"],
    "deepseek_v3": ["-tp 4 -dcp 2 {i} 16 -ep", "-pp 3"],
    "youtu": ["-tp 4 -dcp 4", "-pp 2"],
    "glm4_moe_lite": ["-tp 4 -dcp 4 {i} 16"],
    "kimi_k2-20-heads": ["-tp 3"],
    "kimi_linear": ["-tp 8 -dcp 8", "-tp 2 -dcp 2 {i} 16 -pp 2"],
    "kimi_linear-odd": ["-tp 2 -ep", "-pp 4"],
    "kimi_k3": ["-tp 8 -dcp 8", "-tp 2 -dcp 2 -ep -pp 2", "-pp 5"],
    "kimi_k3-real-heads": ["-tp 2"],
    "kimi_k31": ["-tp 2 -dcp 2 -pp 2"],
    "glm5_next": ["-tp 2 -dcp 2 {i} 16 -ep", "-pp 3"],
    "glm4_moe": ["-tp 4 -dcp 2 -ep"],
    "minicpm3": ["-tp 2 -pp 2"],
    "deepseek_v4": ["-tp 2 -dcp 2 -ep", "-tp 4 -pp 2"],
    "deepseek_v41": ["-tp 2 -dcp 2 {i} 16 -pp 2", "-pp 6"],
    "kimi_k25": ["-tp 2"],
    "deepseek_v32": ["-tp 8 -dcp 4", "-tp 2"],
    "glm_moe_dsa": ["-tp 2 -dcp 2 {i} 16", "-pp 4"],
    "hy_v4": ["-tp 4 -dcp 4 -ep", "-tp 2 -pp 3"],
    "deepseek_v32-fp8": ["-tp 2 -dcp 2 -ep", "-tp 4"],
    "glm4_moe_lite-to-fp8": ["-tp 2"],
}
DATA_PARALLEL = {
    "llama": ["-dp 2"],
    "deepseek_v3": ["-dp 2 -tp 2 -ep"],
    "kimi_linear": ["-dp 4 -ep"],
    "kimi_k3": ["-dp 2 -tp 2"],
    "deepseek_v32-fp8": ["-dp 2"],
}
EVERY_LAYOUT = ["-tp 2", "-pp 2", "-pp 2 -tp 2", "-tp 2 -ep"]
EVERY_LAYOUT += [f"-tp {t} -dcp {d} {{i}} {i}" for t, d in [(2, 2), (4, 2), (4, 4)] for i in (1, 16)]
EVERY_LAYOUT += [f"{size}{ep}" for size in ("-dp 2", "-dp 4", "-dp 2 -tp 2") for ep in ("", " -ep")]


def is_legal(name, layout):
    config, words = MODELS[name]["config"], layout.split()
    size = {flag: int(words[words.index(flag) + 1]) if flag in words else 1 for flag in ("-tp", "-dcp")}
    if "-ep" in words and "moe_intermediate_size" not in config:
        return False
    shares_kv_heads = size["-tp"] % (config["num_key_value_heads"] * size["-dcp"]) == 0
    return "kv_lora_rank" in config or size["-dcp"] == 1 or shares_kv_heads


def pytest_generate_tests(metafunc):
    if "layout" in metafunc.fixturenames:
        more = EVERY_LAYOUT if metafunc.config.getoption("--exhaustive") else []
        layouts = {n: [*LAYOUTS.get(n, []), *DATA_PARALLEL.get(n, []), *more] for n in MODELS}
        cases = [(n, x) for n in MODELS for x in layouts[n] if is_legal(n, x)]
        metafunc.parametrize("name, layout", dict.fromkeys(cases))


def test_answers_and_hits(serve, oracle, name, layout):
    """Prompts of 1 and 7 tokens leave ranks empty. The long ones come in chunks, far above a top-k of 64."""
    cases = load_cases(oracle / name)
    flags = [*layout.format(i=INTERLEAVE).split(), "--threads", 1, "--max-num-batched-tokens", 256]
    with serve(oracle / name, *flags, "--max-num-seqs", 4) as server:
        crowd = [cases[label] for label in ("len1", "len7", "len50", "len70", "chat")]
        assert check_together(server, crowd, count=6) == 5 * [0]
        hits = [check(server, cases[label], count=2) for label in ("len300", "fork1", "fork2", "len300")]
        assert hits == [0, 0 if name in HYBRID else 200, 200, 299]
        assert check(server, cases["len300"], given=5, count=2) == 301


@pytest.mark.parametrize("name", ["deepseek_v2", "kimi_linear-odd"])
def test_a_context_gathered_in_several_slices(serve, oracle, name):
    with serve(oracle / name, "-tp", 2, "-dcp", 2, "--threads", 1, "--max-num-batched-tokens", 260) as server:
        check(server, load_cases(oracle / name)["len1300"])


def test_sampling_settings_reach_the_last_stage(serve, oracle):
    fields = {"max_tokens": 12, "temperature": 1, "seed": 5, "top_k": 40, "repetition_penalty": 1.3}
    fields |= {"logit_bias": {"9": 2.5}, "return_token_ids": True}
    replies = []
    for layout in ([], ["-tp", 2, "-pp", 2]):
        with serve(oracle / "qwen2", *layout, "--threads", 1) as server:
            replies.append(server.complete([9, 8, 7], **fields)["choices"][0]["token_ids"])
    assert replies[0] == replies[1]
