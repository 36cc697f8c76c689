"""Routed experts in host memory change no answer and no hit. The CPU takes the same paths as a GPU."""

import json
import re

import pytest
from oracle_models import MODELS, PREDICTING
from parity import check, check_together, counters, drafting, load_cases, short
from test_models import assert_refused, plan

WITH_EXPERTS = [name for name, spec in MODELS.items() if "moe_intermediate_size" in spec["config"]]
ALL, ONE_LAYER = ("--cpu-offload-gb", 1), ("--cpu-offload-gb", "0.000001")
# On a GPU a cache of a given size would otherwise leave room for copies of all experts.
NO_SPARE = ("--gpu-memory-utilization", 0.001)


def check_with_hits(server, cases, recomputed=1):
    assert "of host memory" in server.log()
    check_together(server, short(cases))
    assert check(server, cases["len70"]) == 0
    assert check(server, cases["len70"]) == len(cases["len70"]["prompt"]) - recomputed


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        option = metafunc.config.getoption
        every = option("--exhaustive") or option("--device") == "cuda"
        metafunc.parametrize(
            "family", WITH_EXPERTS if every else ["deepseek_v32-fp8", "kimi_k3", "glm5_next"]
        )


@pytest.mark.device
def test_answers_and_hits(serve, oracle, family):
    with serve(oracle / family, *ALL, *NO_SPARE) as server:
        check_with_hits(server, load_cases(oracle / family))


@pytest.mark.device
@pytest.mark.parametrize("ranks", ["-tp 2", "-pp 2", "-dp 2 -ep"])
def test_one_layer_on_each_rank(serve, oracle, ranks):
    with serve(oracle / "deepseek_v3", *ONE_LAYER, *NO_SPARE, *ranks.split(), "--threads", 1) as server:
        check_together(server, short(load_cases(oracle / "deepseek_v3")))


@pytest.mark.device
def test_with_drafting(serve, oracle):
    name = next(iter(PREDICTING))
    with serve(oracle / name, *ALL, *NO_SPARE, *drafting("mtp")) as server:
        check_with_hits(server, load_cases(oracle / name), recomputed=2)
        assert counters(server)[2] > 0


@pytest.fixture
def plan_v3(build_dir, tmp_path):
    """DeepSeek-V3's routed experts in bf16, for a GPU. Gives the result, and the plan if there is one."""
    sizes = dict(hidden_size=7168, moe_intermediate_size=2048, n_routed_experts=256, num_hidden_layers=11)
    config = MODELS["deepseek_v3"]["config"] | sizes | dict(first_k_dense_replace=1, torch_dtype="bfloat16")

    def run(*flags):
        result = plan(build_dir, tmp_path, config, "--device", "cuda", "--device-memory", *flags)
        return result, None if result.returncode else json.loads((tmp_path / "plan.json").read_text())

    return run


LAYER_BYTES = 256 * 3 * 7168 * 2048 * 2  # 21 GiB


def test_the_plan_shows_both_memories(plan_v3):
    whole = plan_v3(400)[1]
    result, made = plan_v3(400, "--cpu-offload-gb", 43)
    assert made["offloaded_bytes"] == 3 * LAYER_BYTES == whole["weight_bytes"] - made["weight_bytes"]
    assert made["model_weight_bytes"] == whole["weight_bytes"] and not made["expert_cache_bytes"]
    assert re.search(r"Host memory\n +experts +63.00 GiB", result.stdout)

    made = plan_v3(80, "--cpu-offload-gb", 1000, "--kv-cache-memory-bytes", "8G")[1]
    parts = sum(made[f"{part}_bytes"] for part in ("weight", "workspace", "cache", "expert_cache"))
    assert made["offloaded_bytes"] == 10 * LAYER_BYTES and 70 * 2**30 < parts <= 0.92 * 80 * 2**30


@pytest.mark.parametrize(
    "flags", [(), ("--kv-cache-memory-bytes", "30G"), ("--cpu-offload-gb", 30), ("-tp", 2)]
)
def test_a_refusal_names_the_least_that_fits(plan_v3, flags):
    refusal = plan_v3(80, *flags)[0]
    assert_refused(refusal, "does not fit")
    gib = int(re.search(r"use --cpu-offload-gb (\d+),", refusal.stderr)[1])
    assert plan_v3(80, *flags, "--cpu-offload-gb", gib)[1]
    assert not plan_v3(80, *flags, "--cpu-offload-gb", gib - 21)[1]


def test_offloading_is_not_advised_where_it_cannot_help(plan_v3):
    assert "offload" not in plan_v3(2)[0].stderr
