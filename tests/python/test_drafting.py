"""Drafting changes neither the answers nor, by more than one token, the prefix hits."""

import collections
import json
import math
import shutil
import subprocess

import pytest
from oracle_models import DRAFTS, HYBRID, PREDICTING, STEPS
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
    short,
)

pytestmark = pytest.mark.device
predicting = pytest.mark.parametrize("name", PREDICTING)


def lost(name):
    """A hybrid model's checkpoints keep the hidden vector. Others compute one token again for it."""
    return int(name not in HYBRID)


@predicting
@pytest.mark.parametrize("layout", ["", "--max-num-batched-tokens 7 --block-size 1", "-tp 2 -dcp 2", "-pp 2"])
def test_mtp_answers_and_hits(serve, oracle, name, layout):
    cases = load_cases(oracle / name)
    with serve(oracle / name, *drafting("mtp"), *layout.split(), "--threads", 1) as server:
        check_together(server, [cases[label] for label in ("len1", "len7", "len50", "len70")], count=12)
        hits = [check(server, cases[label], count=6) for label in ("len300", "fork1", "fork2", "len300")]
        assert hits == [0, 199 * lost(name), 200 - lost(name), 299 - lost(name)]
        assert check(server, cases["len300"], given=9, count=4) == 305 - lost(name)
        _, guessed, accepted = counters(server)
        assert 0 < accepted < guessed


@predicting
def test_acceptance_is_high_and_the_same_after_a_hit(serve, oracle, name):
    with serve(oracle / name, *drafting("mtp")) as server:
        totals = []
        for _ in range(2):
            for label, case in load_cases(oracle / name).items():
                check(server, case, cache_salt=label)
            totals.append(counters(server))
        places = [
            server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position=str(i))
            for i in range(DRAFTS)
        ]
    drafts, _, accepted = totals[0]
    assert 1 + accepted / drafts > 2
    assert totals[1] == [2 * total for total in totals[0]]
    assert sum(places) == 2 * accepted and places == sorted(places, reverse=True)


@predicting
@pytest.mark.parametrize("ranks", [1, 2])
def test_draft_logits_cold_and_after_hits(build_dir, device, oracle, name, ranks):
    """The prompts are cold, a resend, a next turn, and one that continues a fork in the middle of a page."""
    long, other = (load_cases(oracle / name)[label] for label in ("len70", "len7"))
    asked = [(other, 0), (long, 0), (long, 0), (long, 3), (other, 3)]
    options = {"device": device, "tp": ranks, "dcp": ranks, "speculative-config": drafting("mtp")[1]}
    compared = collections.Counter()
    for line in draft_logits(build_dir, oracle / name, asked, 3, options):
        case, given = asked[line["prompt"]]
        assert bool(line["cached"]) == (line["prompt"] >= 2)
        if line["generated"] + line["draft"] < 3:  # later ones would lie past the end of the reply
            expected = case["drafts"][given + line["generated"] - 1][line["draft"]]
            assert max(errors(expected, line["top"])) < TOLERANCE
            compared[line["prompt"]] += 1
    assert len(compared) == len(asked) and min(compared.values()) >= 2


@predicting
def test_a_reply_ends_anywhere_in_a_run(serve, oracle, name):
    """So does its cache. Checkpoints every four tokens put rejections at every offset around one."""
    case = load_cases(oracle / name)["len50"]
    output = case["output"]
    flags = ["--max-model-len", 50 + 13, "--prefix-cache-retention-interval", 4]
    with serve(oracle / name, *drafting("mtp", 7), *flags) as server:
        check(server, case, count=13)
        for end in range(2, 11):
            salt = {"cache_salt": f"length {end}"}
            check(server, case, count=end, **salt)
            assert check(server, case, given=end + 1, count=2, **salt) == 50 + end - 1 - lost(name)
            if output[end - 1] not in output[: end - 1]:
                salt = {"cache_salt": f"token {end}"}
                check(server, case, count=end, max_tokens=13, stop_token_ids=[output[end - 1]], **salt)
                assert check(server, case, given=end + 1, count=2, **salt) == 50 + end - 1 - lost(name)


def test_settings_that_depend_on_the_reply_so_far(serve, oracle):
    """With greedy draft tokens, even a sampled reply is the one that its seed gives without drafting."""
    prompt = load_cases(oracle / "dense-mtp")["len7"]["prompt"]
    settings = [
        {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
        {"temperature": 0.3, "seed": 1, "top_p": 0.9},
    ]
    settings += [{"min_tokens": 6, "logit_bias": {"1": 30}}, {"stop": ["e", "t"]}, {"stop": "a"}]
    replies = []
    for flags in ([], drafting("mtp")):
        with serve(oracle / "dense-mtp", *flags) as server:
            choices = [server.complete(prompt, max_tokens=90, **AS_IDS, **s)["choices"][0] for s in settings]
            replies.append([(c["token_ids"], c["text"], c["finish_reason"]) for c in choices])
    assert replies[0] == replies[1]


@pytest.mark.parametrize("rule", ["standard", "block"])
def test_random_drafts_keep_the_distribution(serve, oracle, rule):
    """Three tokens, each among the two likeliest. The first comes from the prompt's step."""
    prompt, draws = load_cases(oracle / "dense-mtp")["len7"]["prompt"], 512
    flags = drafting("mtp", 2, draft_sample_method="probabilistic", rejection_sample_method=rule)
    with serve(oracle / "dense-mtp", *flags) as server:
        chances = {(): 1.0}
        for _ in range(3):
            prefixes, chances = chances, {}
            for prefix, chance in prefixes.items():
                reply = server.complete([*prompt, *prefix], max_tokens=1, logprobs=2, **AS_IDS)
                top = reply["choices"][0]["logprobs"]["top_logprobs"][0]
                for key, logprob in top.items():
                    chances[*prefix, int(key.split(":")[1])] = (
                        chance * math.exp(logprob) / sum(map(math.exp, top.values()))
                    )
        fields = {"max_tokens": 4, "temperature": 1, "top_k": 2, "n": 128, "ignore_eos": True} | AS_IDS
        choices = [
            c
            for seed in range(0, draws, 128)
            for c in server.complete(prompt, seed=seed, **fields)["choices"]
        ]
        _, guessed, accepted = counters(server)
    seen = collections.Counter(tuple(choice["token_ids"][:3]) for choice in choices)
    assert seen.keys() <= chances.keys() and 0 < accepted < guessed
    chi_square = sum((seen[reply] - draws * p) ** 2 / (draws * p) for reply, p in chances.items())
    assert chi_square < 29.9  # with 7 degrees of freedom, chance exceeds it once in ten thousand times


@pytest.mark.parametrize(
    "name, drafter, layout",
    [
        ("deepseek_v3", "deepseek_v3", "-tp 2 -pp 2"),
        ("kimi_linear", "kimi_linear", ""),
        ("hy_v4", "hy_v4", ""),
        ("qwen3-windows", "qwen3-windows", ""),
        ("qwen3-windows", "kimi_linear", ""),
        ("kimi_linear", "qwen3", ""),
    ],
)
def test_a_draft_model(serve, oracle, name, drafter, layout):
    """A model that drafts for itself is always right, which shows that the drafter's caches are."""
    cases = load_cases(oracle / name)
    flags = drafting("draft_model", model=str(oracle / drafter))
    with serve(oracle / name, *flags, *layout.split(), "--threads", 1) as server:
        assert [check(server, cases["len70"], count=10) for _ in range(2)] == [0, 69]
        assert check(server, cases["len70"], given=12, count=9) == 79
        check_together(server, [cases["len1"], cases["len7"]], count=9)
        _, guessed, accepted = counters(server)
    assert accepted == guessed > 0 if name == drafter else accepted < guessed / 2


@pytest.mark.parametrize("name", ["dense-mtp", "hybrid-mtp"])
def test_ngram(serve, oracle, name):
    """These models go by the last token, so they repeat a reply that their prompt holds."""
    cases = load_cases(oracle / name)
    prompt = cases["len7"]["prompt"] + cases["len7"]["output"] + cases["len7"]["prompt"]
    replies = []
    for flags in ([], drafting("ngram", 5, prompt_lookup_min=1, prompt_lookup_max=3)):
        with serve(oracle / name, *flags) as server:
            replies.append(server.complete(prompt, max_tokens=STEPS, **AS_IDS)["choices"][0]["token_ids"])
            if flags:
                assert counters(server)[2] >= 3
                check_together(server, short(cases))
    assert replies[0] == replies[1]


@pytest.mark.parametrize("name, layout", [("dense-mtp", ""), ("hybrid-mtp", ""), ("dense-mtp", "-pp 2")])
def test_ngram_beside_a_drafter(serve, oracle, name, layout):
    """The prompt holds the reply, so a match gives longer runs than the MTP layer's one token."""
    cases = load_cases(oracle / name)
    prompt = cases["len7"]["prompt"] + cases["len7"]["output"] + cases["len7"]["prompt"]
    flags = drafting("mtp", 1, prompt_lookup_min=2, prompt_lookup_max=4, prompt_lookup_num_tokens=6)
    with serve(oracle / name, *flags, *layout.split(), "--threads", 1) as server:
        reply = server.complete(prompt, max_tokens=2 * STEPS, **AS_IDS)["choices"][0]["token_ids"]
        assert server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="5") > 0
        scored = server.complete(prompt + reply, max_tokens=0, echo=True, logprobs=1, **AS_IDS)["choices"][0]
        likeliest = [max(top, key=top.get) for top in scored["logprobs"]["top_logprobs"][len(prompt) :]]
        assert likeliest == [f"token_id:{token}" for token in reply]
        check_together(server, [cases[label] for label in ("len1", "len7", "len50", "len70")])


@predicting
def test_the_number_of_drafts_changes_no_answer(serve, oracle, name):
    """By default the engine tries other numbers from time to time, none included."""
    cases = load_cases(oracle / name)
    with serve(oracle / name, *drafting("mtp", adaptive=True)) as server:
        for label in ("len1", "len7", "len50", "len70"):
            check(server, cases[label])
        check_together(server, [cases[label] for label in ("len1", "len7", "len50", "len70")])
        drafts, drafted, accepted = counters(server)
    assert 0 < accepted < drafted and drafts + accepted < 8 * (STEPS - 1) - 4  # some steps had none


def test_drafts_by_batch_size(serve, oracle):
    cases = load_cases(oracle / "dense-mtp")
    flags = drafting("mtp", num_speculative_tokens_per_batch_size=[[3, 4, 9], [1, 1, 0]])
    with serve(oracle / "dense-mtp", *flags) as server:
        check(server, cases["len7"], n=2)
        assert counters(server) == [0, 0, 0]
        check(server, cases["len7"], n=5)
        assert server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="2") > 0


@pytest.mark.parametrize(
    "setting, rates",
    [
        ({"synthetic_acceptance_length": 2.5}, [1, 0.5, 0]),
        ({"synthetic_acceptance_rates": [0.8, 0.4, 0.3]}, [0.8, 0.4, 0.3]),
    ],
)
def test_synthetic_acceptance(serve, oracle, setting, rates):
    flags = drafting("mtp", rejection_sample_method="synthetic", **setting)
    with serve(oracle / "dense-mtp", *flags, "--load-format", "dummy") as server:
        server.complete([5, 6], max_tokens=150, n=8, seed=1, temperature=1, ignore_eos=True)
        drafts = counters(server)[0]
        for position, rate in enumerate(rates):
            accepted = server.metric(
                "vllm:spec_decode_num_accepted_tokens_per_pos_total", position=str(position)
            )
            assert abs(accepted / drafts - rate) <= 4.5 * math.sqrt(rate * (1 - rate) / drafts) + 8 / drafts
        assert "NOT the model's" in server.log()


@pytest.mark.parametrize("backend", ["auto", "TRITON_MLA"])
def test_the_drafter_has_its_own_cache_format(serve, oracle, backend):
    flags = drafting("mtp", kv_cache_dtype="fp8_ds_mla", attention_backend=backend)
    with serve(oracle / "sparse-mtp", *flags) as server:
        check(server, load_cases(oracle / "sparse-mtp")["len70"])
        assert counters(server)[2] > 0


def test_what_cannot_draft_is_refused_by_name(build_dir, oracle, tmp_path):
    respelled = shutil.copytree(oracle / "qwen2", tmp_path / "respelled")
    tokenizer = json.loads((respelled / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (respelled / "tokenizer.json").write_text(json.dumps(tokenizer))
    for flags, complaint in [
        (drafting("mtp"), "this checkpoint has none"),
        (
            [*drafting("mtp"), "--hf-overrides", '{"num_nextn_predict_layers": 1}'],
            "model.layers.3.shared_head.norm",
        ),
        (drafting("mtp", 8), "num_speculative_tokens"),
        (drafting("eagle"), "not 'eagle'"),
        (drafting("ngram", disable_by_batch_size=4), "'disable_by_batch_size' is not supported"),
        (drafting("ngram", rejection_sample_method="typical"), "rejection_sample_method"),
        ([*drafting("ngram"), "--max-num-batched-tokens", "3"], "must be above num_speculative_tokens"),
        (drafting("mtp", rejection_sample_method="synthetic"), "exactly one of"),
        (drafting("mtp", synthetic_acceptance_length=2), "a synthetic acceptance needs"),
        (
            drafting("mtp", 2, rejection_sample_method="synthetic", synthetic_acceptance_rates=[0.1, 0.2]),
            "never rise",
        ),
        (drafting("mtp", num_speculative_tokens_per_batch_size=[[2, 4, 1]]), "must begin at 1"),
        (drafting("mtp", num_speculative_tokens_per_batch_size=[[1, 4, 1], [4, 5, 0]]), "not overlap"),
        (drafting("draft_model"), "'model'"),
        (drafting("draft_model", model=str(oracle / "kimi_linear-odd")), "vocabulary has 515 tokens"),
        (drafting("draft_model", model=str(respelled)), "vocabulary differs"),
    ]:
        command = [build_dir / "latens", "run", oracle / "deepseek_v3", "a", "--device", "cpu", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 1 and complaint in result.stderr
