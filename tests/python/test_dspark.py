"""A DSpark drafter proposes what its definition does, and changes neither the answers nor the hits."""

import collections
import json
import subprocess

import pytest
from oracle_models import DRAFTS, DSPARKS
from parity import (
    AS_IDS,
    TOLERANCE,
    check,
    check_together,
    counters,
    draft_logits,
    drafting,
    errors,
    load_cases,
    mean_error,
)

pytestmark = pytest.mark.device


def dspark(oracle, name, tokens=DRAFTS, **more):
    return drafting("dspark", tokens, model=str(oracle / f"{name}-dspark"), **more)


@pytest.mark.parametrize(
    "name, ranks",
    [
        *((spec["target"], {}) for spec in DSPARKS.values()),
        ("dense-mtp", {"tp": 2, "dcp": 2}),
        ("kimi_k3", {"pp": 2}),
        ("kimi_k3-real-heads", {"pp": 2}),
        ("sparse-mtp", {"tp": 2, "dcp": 2, "pp": 2}),
        ("qwen2-odd", {"tp": 3, "dcp": 3}),
        ("qwen3", {"pp": 3}),
        ("deepseek_v41", {"tp": 2, "dcp": 2, "pp": 2}),
    ],
    ids=str,
)
def test_draft_logits_cold_and_after_hits(build_dir, device, oracle, name, ranks):
    """The prompts are cold, a resend, a next turn, and one that continues a fork in the middle of a page."""
    long, other = (load_cases(oracle / f"{name}-dspark")[label] for label in ("len70", "len7"))
    asked, reply = [(other, 0), (long, 0), (long, 0), (long, 3), (other, 3)], 8
    options = {"device": device, "speculative-config": dspark(oracle, name)[1]} | ranks
    compared = collections.Counter()
    for line in draft_logits(build_dir, oracle / name, asked, reply, options):
        case, given = asked[line["prompt"]]
        assert bool(line["cached"]) == (line["prompt"] >= 2)
        if line["generated"] + DRAFTS < reply:  # later blocks are cut off at the end of the reply
            expected = case["drafts"][given + line["generated"] - 1][line["draft"]]
            assert max(errors(expected, line["top"])) < TOLERANCE
            compared[line["prompt"]] += 1
    assert len(compared) == len(asked)


@pytest.mark.parametrize("name, bound", [("dense-mtp", 0.03), ("qwen3", 0.15)])
def test_draft_logits_in_bfloat16(build_dir, device, oracle, name, bound):
    """It takes the fastest kernels. Only the first block is compared, since the reply may part after that."""
    case = load_cases(oracle / f"{name}-dspark")["len70"]
    options = {"device": device, "dtype": "bfloat16", "speculative-config": dspark(oracle, name)[1]}
    lines = list(draft_logits(build_dir, oracle / name, [(case, 0)], 8, options))[:DRAFTS]
    error = mean_error({"steps": case["drafts"][0]}, [line["top"] for line in lines])
    print(f"mean error {error:.4f}")
    assert error < bound


@pytest.mark.parametrize(
    "name, layout",
    [
        ("dense-mtp", ""),
        ("sparse-mtp", "--max-num-batched-tokens 7 --block-size 1"),
        ("hybrid-mtp", "-tp 2 -dcp 2"),
    ],
)
def test_answers_and_hits(serve, oracle, name, layout):
    cases = load_cases(oracle / name)
    with serve(oracle / name, *dspark(oracle, name), *layout.split(), "--threads", 1) as server:
        check_together(server, [cases[label] for label in ("len1", "len7", "len50", "len70")], count=12)
        hits = [check(server, cases[label], count=6) for label in ("len300", "fork1", "fork2", "len300")]
        assert hits == [0, 0 if name == "hybrid-mtp" else 200, 200, 299]
        assert check(server, cases["len300"], given=9, count=4) == 305
        drafts, guessed, accepted = counters(server)
    assert drafts / 2 < accepted < guessed


def test_a_sequence_drafts_alike_in_any_batch(serve, oracle):
    """Forty blocks of 15 are more than any device computes the logits of at once."""
    case, copies = load_cases(oracle / "dense-mtp")["len7"], 40
    with serve(oracle / "dense-mtp", *dspark(oracle, "dense-mtp", 15)) as server:
        check(server, case, count=8)
        alone = counters(server)
        choices = server.complete([case["prompt"]] * copies, max_tokens=8, **AS_IDS)["choices"]
        assert [choice["token_ids"] for choice in choices] == [case["output"][:8]] * copies
        assert counters(server) == [(1 + copies) * total for total in alone] and alone[2] > 0


def test_the_pool_restores_its_caches_in_their_own_format(serve, oracle, tmp_path):
    case = load_cases(oracle / "hybrid-mtp")["len300"]
    flags = [*dspark(oracle, "hybrid-mtp", kv_cache_dtype="fp8", attention_backend="TRITON_MLA")]
    flags += ["--kv-pool", f"file://{tmp_path}", "--threads", 1]
    with serve(oracle / "hybrid-mtp", *flags) as server:
        assert check(server, case) == 0
        cold = counters(server)
    with serve(oracle / "hybrid-mtp", *flags, "-pp", 2) as server:
        assert check(server, case) == 299
        assert counters(server) == cold and cold[2] > 0


def plan(build_dir, model, tmp_path, *flags):
    command = [
        build_dir / "latens",
        "plan",
        model,
        "--device-memory",
        "80",
        "--output-json",
        tmp_path / "plan",
    ]
    subprocess.run([*command, *flags], check=True, capture_output=True)
    return json.loads((tmp_path / "plan").read_text())


def test_the_plan_counts_it(build_dir, oracle, tmp_path):
    """Its embedding is the target's, and its confidence head is not used. Norms are kept in fp32."""
    header = (oracle / "dense-mtp-dspark" / "model.safetensors").read_bytes()
    tensors = json.loads(header[8 : 8 + int.from_bytes(header[:8], "little")])
    stored = sum(
        (tensor["data_offsets"][1] - tensor["data_offsets"][0]) * (2 if len(tensor["shape"]) == 1 else 1)
        for name, tensor in tensors.items()
        if not name.startswith(("__", "embed_tokens", "confidence_head"))
    )
    plain = plan(build_dir, oracle / "dense-mtp", tmp_path)
    both = plan(build_dir, oracle / "dense-mtp", tmp_path, *dspark(oracle, "dense-mtp", kv_cache_dtype="fp8"))
    assert both["weight_bytes"] - plain["weight_bytes"] == stored + 4 * 32  # and its rotary frequencies
    assert both["token_bytes"] - plain["token_bytes"] == 2 * 584


@pytest.mark.parametrize(
    "target, changes, complaint",
    [
        ("dense-mtp", {"architectures": ["DFlashDraftModel"]}, "not 'DFlashDraftModel'"),
        ("dense-mtp", {"model_type": "gemma4_text"}, "model_type 'gemma4_text'"),
        ("dense-mtp", {"markov_head_type": "rnn"}, "markov_head_type 'rnn'"),
        ("dense-mtp", {"draft_vocab_size": 100}, "draft_vocab_size of 100"),
        ("dense-mtp", {"mla_use_output_gate": True}, "'mla_use_output_gate' is not supported"),
        ("dense-mtp", {"dflash_config": {"conv_kernel_size": 2}}, "'conv_kernel_size' in 'dflash_config'"),
        ("dense-mtp", {"layer_types": ["sliding_attention", "full_attention"]}, "mixes sliding and full"),
        ("dense-mtp", {"aux_hidden_stream": "normed"}, "aux_hidden_stream 'normed'"),
        ("dense-mtp", {"mask_token_id": 512}, "'mask_token_id'"),
        ("dense-mtp", {"target_layer_ids": [1, 0]}, "ascending"),
        ("dense-mtp", {"target_layer_ids": [0, 2]}, "after 3 layers, and the target has only 2"),
        ("dense-mtp", {"target_layer_ids": [0]}, "context_proj.weight"),
        ("dense-mtp", {"markov_rank": 0}, "markov_head.markov_w1.weight"),
        ("dense-mtp", {"hidden_size": 128}, "hidden_size is 128 and the target's 256"),
        ("deepseek_v3", {}, "trained for a target of 2 layers, and this one has 3"),
        ("hy_v4", {}, "not supported for hy_v4"),
    ],
)
def test_what_it_cannot_compute_is_refused_by_name(build_dir, oracle, tmp_path, target, changes, complaint):
    original = oracle / "dense-mtp-dspark"
    (tmp_path / "model.safetensors").symlink_to(original / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((original / "config.json").read_text()) | changes)
    )
    command = [build_dir / "latens", "run", oracle / target, "a", "--device", "cpu"]
    result = subprocess.run(
        [*command, *drafting("dspark", model=str(tmp_path))], capture_output=True, text=True
    )
    assert result.returncode == 1 and complaint in result.stderr
