"""The sums and exchanges between real processes, as `latens bench collectives` checks them."""

import json
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
from parity import AS_IDS, check, errors, load_cases
from test_rank_jobs import latens

pytestmark = pytest.mark.device


@pytest.mark.parametrize("ranks, flags", [(3, []), (2, ["--disable-custom-all-reduce"])])
def test_every_way_gives_the_bits_of_one_rank(build_dir, device, tmp_path, ranks, flags):
    path = tmp_path / "times.json"
    arguments = ["--device", device, "-tp", ranks, "--check-seconds", 0, "--max-tokens", 2, *flags]
    result = latens(build_dir, "bench", "collectives", *arguments, "--output-json", path)
    assert result.returncode == 0, result.stderr
    with_peers = device == "cuda" and not flags
    assert result.stdout.count("right to the bit") == (3 if with_peers else 1)
    assert ("uses peer memory" in result.stderr) == with_peers
    times = json.loads(path.read_text())
    assert [row["bytes"] for row in times] == [n * 7168 * (2 if device == "cuda" else 4) for n in (1, 2)]
    assert all(
        row[key]["seconds"] > 0 for row in times for key in ("sum_and_norm", "all_gather", "all_to_all")
    )


def test_a_chunk_whose_tokens_gpus_share_out(serve, oracle):
    with serve(
        oracle / "deepseek_v32-fp8", "-tp", 3, "--threads", 1, "--max-num-batched-tokens", 1100
    ) as server:
        check(server, load_cases(oracle / "deepseek_v32-fp8")["len1300"], count=2)


def test_bf16_sums_do_not_depend_on_their_route(serve, oracle, device):
    """The fused norm gives bf16 rows here, which neither fp32 nor a trace of the blocks would use."""
    if device != "cuda":
        pytest.skip("needs bf16 activations")
    cases = load_cases(oracle / "deepseek_v32-fp8")

    def logprobs(*flags):
        fields = {"max_tokens": 2, "logprobs": 20} | AS_IDS
        with serve(
            oracle / "deepseek_v32-fp8", "--dtype", "bfloat16", "--max-num-batched-tokens", 1100, *flags
        ) as server:
            replies = [
                server.complete(case["prompt"], cache_salt=name, **fields) for name, case in cases.items()
            ]
        return [reply["choices"][0]["logprobs"]["top_logprobs"] for reply in replies]

    def median_error(reported):
        pairs = zip(cases.values(), reported, strict=True)
        return statistics.median(e for case, steps in pairs for e in errors(case["steps"][0], steps[0]))

    with ThreadPoolExecutor(3) as threads:
        layouts = [], ["-tp", 2], ["-tp", 2, "--disable-custom-all-reduce"]
        alone, with_peers, with_nccl = threads.map(lambda flags: logprobs(*flags), layouts)
    assert with_peers == with_nccl
    assert median_error(with_peers) < 2 * median_error(alone)


def test_the_plan_estimates_a_step(build_dir, data_dir, tmp_path):
    """DeepSeek-V3 has 61 layers, and a token reads 37 billion parameters, most of them in one byte."""
    shutil.copy(data_dir / "configs" / "DeepSeek-V3.json", tmp_path / "config.json")

    def estimate(*flags):
        path = tmp_path / "plan.json"
        hardware = ["--device", "cuda", "--device-memory", 140, "--memory-bandwidth", 1000]
        result = latens(build_dir, "plan", tmp_path, *hardware, *flags, "--output-json", path)
        assert "Estimate, not a measurement" in result.stdout, result.stderr
        return json.loads(path.read_text())["estimated_step_seconds"]

    plain = estimate("-tp", 8)
    assert 37e9 / 8 < plain["weights"] * 1e12 < 2 * 37e9 / 8
    assert 37e9 / 2 < estimate("-dp", 8, "-ep")["weights"] * 1e12 < 37e9  # all attention, and a few experts
    assert estimate("-tp", 8, "-dcp", 8)["caches"] == pytest.approx(plain["caches"] / 8, rel=0.2)
    slower = estimate("-tp", 8, "--link-latency", 15)["collectives"] - plain["collectives"]
    assert slower == pytest.approx(2 * 61 * 10e-6, rel=0.03)
