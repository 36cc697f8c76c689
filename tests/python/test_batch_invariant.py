"""--batch-invariant beyond the composition test: long contexts, crowds, sampling, many ranks."""

import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from parity import AS_IDS, drafting
from serving import environment

pytestmark = pytest.mark.device
FLAGS = ["--batch-invariant", "--dtype", "bfloat16"]
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "seed": 7, "max_tokens": 12, "logprobs": 3, "ignore_eos": True}


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(5, 500), k=length)


def bits(choice, start=0):
    return choice["logprobs"]["top_logprobs"][start:]


def sample(server, prompts, **fields):
    """The first prompt's tokens and log-probabilities."""
    choice = server.complete(prompts, **SAMPLED | AS_IDS | fields)["choices"][0]
    return choice["token_ids"], bits(choice)


def score(server, prompt, tokens, **fields):
    reply = server.complete(prompt + tokens, max_tokens=0, echo=True, logprobs=3, **AS_IDS | fields)
    return bits(reply["choices"][0], len(prompt))


def median_gap(these, those):
    gaps = [abs(max(a.values()) - max(b.values())) for a, b in zip(these, those, strict=True)]
    return sorted(gaps)[len(gaps) // 2]


@pytest.mark.parametrize("name, cache", [("dense-mtp", "auto"), ("dense-mtp", "fp8"), ("gqa-mtp", "auto")])
def test_a_reply_that_crosses_into_a_third_split_of_the_keys(serve, oracle, name, cache):
    """The splits must also add up to what attention gives without them."""
    prompt, flags = random_prompt(2042), [*FLAGS, "--kv-cache-dtype", cache, "--max-model-len", 2100]
    with serve(oracle / name, *flags) as server:
        tokens, logprobs = sample(server, [prompt])
    more = ["--threads", 1, "--max-num-batched-tokens", 333, "--block-size", 128, *drafting("mtp")]
    with serve(oracle / name, *flags, *more) as server:
        assert score(server, prompt, tokens) == logprobs
        crowd = [prompt, *(prompt[:n] + [4] for n in (2041, 2000, 1020, 1, *range(1900, 1940)))]
        assert sample(server, crowd) == (tokens, logprobs)
    with serve(oracle / name, *flags[1:]) as server:
        usual = score(server, prompt, tokens)
    assert median_gap(usual, logprobs) < 0.02


@pytest.mark.parametrize("name", ["deepseek_v32-fp8", "deepseek_v3-packed", "kimi_k3-real-heads"])
def test_in_crowds_of_every_size(serve, oracle, name):
    """Kernels change with the tokens of a step, and with those of an expert."""
    prompt = random_prompt(130)
    with serve(oracle / name, *FLAGS, "--no-enable-prefix-caching") as server:
        tokens, logprobs = sample(server, [prompt])
        assert score(server, prompt, tokens) == logprobs
        for count in 1, 4, 15, 45:
            crowd = [prompt, *(random_prompt(2, seed) for seed in range(count))]
            assert sample(server, crowd) == (tokens, logprobs), count


@pytest.mark.parametrize("shape", ["v2-lite", "v32-rank", "k2-rank", "glm52-rank", "k3-rank", "v4-rank"])
def test_at_the_flagships_widths(serve, device, shape, tmp_path, monkeypatch):
    """Only these make a GPU split its products. Three layers, with dummy weights."""
    if device == "cpu":
        pytest.skip("too large for the CPU")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    from model_shapes import SHAPES, config_of

    config = config_of(shape, {"num_hidden_layers": 3, "first_k_dense_replace": 1})
    if "compress_ratios" in config:
        config |= {"compress_ratios": [0, 4, 128], "first_k_dense_replace": 0}
    if "linear_attn_config" in config:
        config["linear_attn_config"] = config["linear_attn_config"] | {
            "kda_layers": [1, 2],
            "full_attn_layers": [3],
        }
    config |= {name: value[:3] for name, value in config.items() if name.endswith("_types")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--load-format", "dummy", "--max-model-len", 2400, "--max-num-batched-tokens", 2048]
    flags += ["--kv-cache-memory-bytes", "1G"]
    prompt = random_prompt(2300)
    with serve(tmp_path, *FLAGS, *SHAPES[shape].flags, *flags) as server:
        tokens, logprobs = sample(server, [prompt])
        assert score(server, prompt, tokens, cache_salt="cold") == logprobs
        for count in 3, 20, 200:
            crowd = [prompt, *(random_prompt(2, seed) for seed in range(count))]
            assert sample(server, crowd) == (tokens, logprobs), count
        assert sample(server, [prompt, *(prompt[:-n] for n in range(1, 40))]) == (tokens, logprobs)


@pytest.mark.parametrize("ranks", ["-tp 4 -dcp 2", "-tp 4 -ep"])
def test_sums_over_more_than_two_ranks(serve, oracle, ranks):
    """With two, any order gives the same sum."""
    prompt = random_prompt(150)
    with serve(oracle / "deepseek_v32", *FLAGS, *ranks.split(), "--threads", 1) as server:
        tokens, logprobs = sample(server, [prompt], max_tokens=5)
        assert score(server, prompt, tokens, cache_salt="cold") == logprobs


@pytest.mark.parametrize("ranks", ["-dp 4 -ep", "-dp 2 -tp 2"])
def test_every_data_parallel_engine_gives_the_same_bits(serve, oracle, ranks):
    """Each engine answers alone, and then all do at once."""
    prompt, engines = random_prompt(150), range(int(ranks.split()[1]))
    with serve(oracle / "deepseek_v32", *FLAGS, *ranks.split(), "--threads", 1) as server:
        tokens, logprobs = sample(server, [prompt], max_tokens=5, engine=0)
        for engine in engines:
            assert score(server, prompt, tokens, cache_salt="cold", engine=engine) == logprobs

        def in_a_crowd(engine):
            crowd = [prompt, *(random_prompt(200, seed) for seed in range(1, 1 + engine))]
            return sample(server, crowd, max_tokens=5, cache_salt="crowd", engine=engine)

        with ThreadPoolExecutor(len(engines)) as threads:
            assert list(threads.map(in_a_crowd, engines)) == [(tokens, logprobs)] * len(engines)
    with serve(oracle / "deepseek_v32", *FLAGS[1:]) as server:
        assert median_gap(score(server, prompt, tokens), logprobs) < 0.02


def test_the_variable_sets_it_and_the_bits_differ_without_it(serve, oracle):
    prompt = random_prompt(300)
    for value, flags, same in ("1", [], True), ("0", [], False), ("1", ["--no-batch-invariant"], False):
        with serve(oracle / "dense-mtp", *FLAGS[1:], *flags, env={"VLLM_BATCH_INVARIANT": value}) as server:
            tokens, logprobs = sample(server, [prompt])
            assert (score(server, prompt, tokens, cache_salt="cold") == logprobs) == same
            assert "VLLM_BATCH_INVARIANT" not in server.log()


def test_pool_values_serve_only_the_same_arithmetic(serve, oracle, tmp_path):
    hits = []
    for flags in [], FLAGS, [*FLAGS, "-tp", 2], [*FLAGS, "--block-size", 128, "--threads", 1]:
        with serve(oracle / "dense-mtp", *FLAGS[1:], *flags, "--kv-pool", f"file://{tmp_path}") as server:
            reply = server.complete(random_prompt(300), max_tokens=1)
            server.settle_pool()
        hits.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert hits == [0, 0, 0, 299]


@pytest.mark.parametrize(
    "flags, words",
    [
        (drafting("mtp", draft_sample_method="probabilistic"), "probabilistic"),
        (drafting("mtp", rejection_sample_method="synthetic", synthetic_acceptance_length=2), "synthetic"),
        (("--cpu-offload-gb", "1"), "--cpu-offload-gb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_a_reply_is_refused(build_dir, oracle, device, flags, words):
    command = [build_dir / "latens", "plan", oracle / "dense-mtp", "--device", device, *FLAGS, *flags]
    result = subprocess.run(command, capture_output=True, text=True, env=environment())
    assert result.returncode and "--batch-invariant does not work with" in result.stderr
    assert words in result.stderr
