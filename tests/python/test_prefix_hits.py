"""Prefix hits are exact to the token, and leave the answers those of transformers."""

import pytest
from oracle_models import HYBRID, STEPS
from parity import check, check_together, load_cases

pytestmark = pytest.mark.device
ATTENTION_ONLY = ["qwen3", "deepseek_v3", "glm_moe_dsa"]


@pytest.fixture(
    scope="module",
    params=[(n, p) for n in [*ATTENTION_ONLY, "kimi_linear", "kimi_linear-odd"] for p in (1, 16, 64)]
    + [("deepseek_v32", 16), ("hy_v4", 16), ("kimi_k3", 16), ("qwen3-windows", 16), ("qwen2-windows", 4)]
    + [("glm5_next", 2), ("deepseek_v4", 16), ("deepseek_v41", 4)],
    ids=str,
)
def running(request, serve, oracle):
    name, page = request.param
    with serve(oracle / name, "--block-size", page) as server:
        yield server, load_cases(oracle / name), name in HYBRID


@pytest.fixture
def served(running):
    running[0].http.post("/reset_prefix_cache").raise_for_status()
    return running


def test_a_resend_computes_one_token(served):
    server, cases, _ = served
    for label in ("len1", "len7", "len70", "chat"):
        hits = [check(server, cases[label], cache_salt=label) for _ in range(3)]
        assert hits == [0] + 2 * [len(cases[label]["prompt"]) - 1]


def test_the_next_turn_hits_all_but_the_last_generated_token(served):
    server, cases, _ = served
    case = cases["len50"]
    assert check(server, case, count=6) == 0
    assert check(server, case, given=9, count=7) == 50 + 5
    assert check(server, case, given=17) == 50 + 15


def test_a_step_run_past_a_stop_token_loses_nothing(served):
    server, cases, _ = served
    case = cases["len50"]
    last = next(i for i in range(5, STEPS) if case["output"][i] not in case["output"][:i])
    check(server, case, count=last + 1, max_tokens=STEPS, stop_token_ids=[case["output"][last]])
    assert check(server, case, given=last + 3) == 50 + last


def test_a_fork_is_hit_exactly(served):
    """A hybrid model has no state at the fork until a request has parted there."""
    server, cases, hybrid = served
    hits = [check(server, cases[label]) for label in ("len300", "fork1", "fork2", "len300")]
    assert hits == [0, 0 if hybrid else 200, 200, 299]
    assert server.metric("latens:prefix_cache_missed_tokens_total", reason="no_state") >= 200 * hybrid


def test_a_rewritten_generation_prefix_keeps_the_turn(served):
    server, cases, _ = served
    messages = cases["chat"]["messages"]
    stable = server.post("/tokenize", messages=messages, add_generation_prompt=False)["count"]
    server.post("/v1/chat/completions", messages=messages, max_tokens=3)
    later = server.post("/v1/chat/completions", messages=[*messages, messages[-1]], max_tokens=1)
    assert later["usage"]["prompt_tokens_details"]["cached_tokens"] == stable


def test_any_common_prefix_of_rows_is_hit(served):
    server, cases, hybrid = served
    if hybrid:
        pytest.skip("recurrent state is kept at checkpoints only")
    case = cases["len70"]
    for shared in (1, 15, 16, 17, 63, 64, 65, 69, 70):
        other = case["prompt"][:shared] + 20 * [4]
        server.complete(other, max_tokens=1, cache_salt=str(shared))
        assert check(server, case, count=3, cache_salt=str(shared)) == min(shared, 69)


def test_salts_keep_tenants_apart(served):
    server, cases, _ = served
    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a"}, {}]
    assert [check(server, cases["len50"], count=2, **salt) for salt in salts] == [0, 0, 0, 49, 49]


def test_requests_that_arrive_together_compute_their_prompt_once(served):
    server, cases, _ = served
    assert sorted(check_together(server, 4 * [cases["len300"]], salted=False)) == [0, 299, 299, 299]


@pytest.mark.parametrize("length", [32, 45])
@pytest.mark.parametrize("name", ["glm4_moe_lite", "glm_moe_dsa"])
def test_a_resent_prompt_goes_on_from_the_same_rows(serve, oracle, name, length):
    """Its last token now runs alone, and rounds differently. Only the first logits may show that."""
    fields = {"max_tokens": 6, "logprobs": 0, "ignore_eos": True}
    with serve(oracle / name, "--block-size", 16) as server:
        first, again = (server.complete([*range(9, 9 + length)], **fields) for _ in range(2))
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == length - 1
    scores = [reply["choices"][0]["logprobs"]["token_logprobs"] for reply in (first, again)]
    assert scores[0][1:] == scores[1][1:] and scores[0][0] == pytest.approx(scores[1][0], abs=1e-3)
