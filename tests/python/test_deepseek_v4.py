"""DeepSeek-V4 and V4.1: the reference, hits on and around the edges of compressed rows, short prefill, and
the published configs."""

import json
import random
import re
import subprocess

import pytest
from oracle_models import MODELS, TOP, VOCAB, published_config
from parity import AS_IDS, TOLERANCE, check, counters, draft_logits, drafting, load_cases
from test_models import assert_refused, plan

EDGES = [3, 4, 5, 127, 128, 129, 130, 255, 256, 257]


def test_the_reference_is_transformers_on_v4(oracle):
    import oracle_compressed
    import torch

    model, case = (
        oracle_compressed.reference(oracle / "deepseek_v4"),
        load_cases(oracle / "deepseek_v4")["len300"],
    )
    logits = model(torch.tensor([case["prompt"] + case["output"][:-1]])).logits[0, 299:]
    for row, step in zip(logits.log_softmax(1), case["steps"], strict=True):
        assert row[step["top_ids"]].tolist() == pytest.approx(step["top_logprobs"], abs=1e-4)


def ask(server, prompt, count, salt):
    """The cached tokens, and the reply's tokens and log-probabilities."""
    reply = server.complete(
        prompt, max_tokens=count, logprobs=TOP, ignore_eos=True, cache_salt=salt, **AS_IDS
    )
    choice = reply["choices"][0]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return cached, choice["token_ids"], choice["logprobs"]["token_logprobs"]


@pytest.mark.device
@pytest.mark.parametrize(
    "name, drafter, ranks",
    [("compressed-mtp", "mtp", "-tp 2 -dcp 2"), ("deepseek_v41-dspark", "dspark", "-tp 1")],
)
def test_hits_around_the_edges_of_rows(serve, oracle, tmp_path, name, drafter, ranks):
    """The cold server has no drafter, so the other's rejected drafts must have left no trace."""
    flags = [*ranks.split(), *drafting(drafter), "--kv-pool", f"file://{tmp_path}", "--threads", 1]
    text = random.Random(0).choices(range(8, VOCAB), k=max(EDGES))
    with serve(oracle / name, "--no-enable-prefix-caching") as cold, serve(oracle / name, *flags) as server:

        def hit(prompt, expected):
            cached, tokens, logprobs = ask(server, prompt, len(expected[0]), str(length))
            assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=TOLERANCE))
            return cached

        for length in EDGES:
            prompt = text[:length]
            _, tokens, logprobs = ask(cold, prompt, 9, "cold")
            assert [hit(prompt, (tokens[:5], logprobs[:5])) for _ in range(2)] == [0, length - 1]
            assert hit(prompt + tokens[:5], (tokens[5:], logprobs[5:])) == length + 4
            server.settle_pool()
            server.http.post("/reset_prefix_cache").raise_for_status()
            assert hit(prompt, (tokens[:5], logprobs[:5])) == length - 1
            assert hit(prompt + tokens[:5], (tokens[5:], logprobs[5:])) == length + 4
        _, drafted, accepted = counters(server)
        assert accepted < drafted


@pytest.mark.device
@pytest.mark.parametrize("options", ["--kv-pool file://{folder}", "-tp 2 -dcp 2 -pp 3"])
def test_short_prefill_is_exact_at_the_end_and_at_checkpoints(serve, oracle, tmp_path, options):
    """Rows that the late layers skip stay NaN."""
    case = load_cases(oracle / "deepseek_v41")["len1300"]
    flags = [
        *options.format(folder=tmp_path).split(),
        "--block-size",
        4,
        "--max-num-batched-tokens",
        300,
        "--threads",
        1,
    ]
    with serve(oracle / "deepseek_v41", *flags, "--prefix-cache-retention-interval", 601) as server:
        assert check(server, case) == 0
        if "pool" in options:
            server.settle_pool()
            server.http.post("/reset_prefix_cache").raise_for_status()
        assert check(server, case) == 1299
        fork = [*case["prompt"][:1202], case["prompt"][1202] ^ 1]
        cached, *reply = ask(server, fork, 3, None)
        scored = server.complete(fork + reply[0], max_tokens=0, echo=True, logprobs=0)  # which skips nothing
        assert cached == 1202
        assert reply[1] == pytest.approx(
            scored["choices"][0]["logprobs"]["token_logprobs"][-3:], abs=TOLERANCE
        )


@pytest.mark.device
def test_short_prefill_leaves_the_drafters_logits_alone(build_dir, device, oracle, tmp_path):
    """A run that is traced skips nothing."""
    model = oracle / "deepseek_v41-dspark"
    options = {"device": device, "block-size": 4, "speculative-config": drafting("dspark")[1]}
    short, whole = (
        [line["top"] for line in draft_logits(build_dir, model, [(load_cases(model)["len300"], 0)], 6, own)]
        for own in (options, options | {"trace-dir": tmp_path})
    )
    assert whole and short == [pytest.approx(top, abs=TOLERANCE) for top in whole]


def test_short_prefill_leaves_out_the_late_layers(build_dir, oracle):
    """Three of six layers are late, so a step that skipped nothing would route six times."""
    flags = "--batch-size=1 --input-len=320 --output-len=1 --num-iters=1 --num-iters-warmup=0 --profile"
    flags += " --device=cpu --threads=1 --max-num-batched-tokens=32 --block-size=4"
    command = [build_dir / "latens", "bench", "latency", "--model", oracle / "deepseek_v41", *flags.split()]
    report = subprocess.check_output(command, text=True)
    assert 3 < float(re.search(r"^route +([\d.]+)", report, re.MULTILINE)[1]) < 4.5


@pytest.mark.parametrize("name, most", [("V4-Flash", 3600), ("V4-Pro", 5100), ("V4.1-Flash", 900)])
def test_a_token_of_a_published_config_is_small(build_dir, data_dir, tmp_path, name, most):
    config = json.loads((data_dir / "configs" / f"DeepSeek-{name}.json").read_text())
    assert plan(build_dir, tmp_path, config, "-tp", 8, "--device-memory", 140).returncode == 0
    assert 0.97 * most < json.loads((tmp_path / "plan.json").read_text())["token_bytes"] <= most


@pytest.mark.parametrize(
    "name, change, word",
    [
        ("deepseek_v4", {"compress_ratios": [0, 4, 64]}, "compress_ratios"),
        ("deepseek_v4", {"compress_ratios": [0, 4]}, "compress_ratios"),
        ("deepseek_v4", {"o_groups": 3}, "o_groups"),
        ("deepseek_v4", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("deepseek_v4", {"first_k_dense_replace": 1}, "dense layers"),
        ("deepseek_v41", {"kv_source_layer_ids": [1]}, "kv_source_layer_ids"),
        ("deepseek_v41", {"candidate_source_layer_id": 1}, "candidate_source_layer_id"),
        ("deepseek_v41", {"engram_layer_ids": [2, 1]}, "engram_layer_ids"),
        ("deepseek_v41", {"engram_num_embeddings": [660, 865]}, "engram_num_embeddings"),
        ("deepseek_v41", {"num_hash_layers": 1}, "num_hash_layers"),
    ],
)
def test_a_config_is_refused_by_name(build_dir, tmp_path, name, change, word):
    config = published_config(MODELS[name] | {"config": MODELS[name]["config"] | change})
    assert_refused(plan(build_dir, tmp_path, config), word)
