"""Several engines behind one server. test_ranks.py has every family's answers and hits."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq
from parity import AS_IDS, check, counters, drafting, load_cases
from serving import PATIENCE
from test_kv_events import Subscriber
from test_rank_jobs import job_of

pytestmark = pytest.mark.device
JSON = {"type": "json_object"}


@pytest.fixture(scope="module")
def cases(oracle):
    return load_cases(oracle / "dense-mtp")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dp")


@pytest.fixture(scope="module")
def server(serve, oracle, folder):
    """Three engines that draft, and each publish events. Two whole steps take two rounds of the exchange."""
    events = {"enable_kv_cache_events": True, "topic": "kv@pod@model"}
    events |= {"endpoint": f"ipc://{folder}/events", "replay_endpoint": f"ipc://{folder}/replay"}
    flags = ["-dp", 3, "-ep", "--threads", 1, "--max-num-batched-tokens", 300, "--block-size", 16]
    flags += ["--kv-events-config", json.dumps(events), "--kv-pool", f"file://{folder}/pool"]
    with serve(oracle / "dense-mtp", *flags, *drafting("mtp")) as running:
        yield running


def by_engine(server, name):
    return [server.metric(name, engine=str(engine)) for engine in range(3)]


def growth(server, name, action):
    before = by_engine(server, name)
    action()
    return [now - then for now, then in zip(by_engine(server, name), before, strict=True)]


def endless(server, engine, **fields):
    connection = server.send("/v1/completions", engine, prompt=[7], max_tokens=2000, **fields)
    server.wait_for_metric("vllm:num_requests_running", 1, engine=str(engine))
    return connection


def test_the_header_picks_an_engine_and_the_others_idle(server, cases):
    for name, amount in [("vllm:prompt_tokens_total", 70), ("vllm:e2e_request_latency_seconds_count", 1)]:
        assert growth(server, name, lambda: check(server, cases["len70"], engine=2)) == [0, 0, amount]
    assert counters(server)[2] > 0
    for wrong in ("3", "-1", "one", ""):
        reply = server.http.post(
            "/v1/completions", json={"prompt": "a"}, headers={"X-data-parallel-rank": wrong}
        )
        assert reply.status_code == 400 and "from 0 to 2" in reply.text
    names = [family.name for family in server.metric_families()]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("home", [0, 1, 2])
def test_a_request_follows_its_prefix(server, cases, home):
    salt = {"cache_salt": f"home {home}"}
    check(server, cases["len300"], count=1, engine=home, **salt)
    hits = growth(
        server, "vllm:prefix_cache_hits_total", lambda: check(server, cases["fork1"], count=2, **salt)
    )
    assert hits == [199 * (engine == home) for engine in range(3)]


def test_a_crowd_with_one_short_prefix_is_spread(server):
    prompts = [[*range(5, 45), 50 + i] for i in range(48)]
    served = growth(
        server,
        "vllm:request_prompt_tokens_count",
        lambda: server.complete(prompts, max_tokens=8, ignore_eos=True),
    )
    assert sum(served) == 48 and min(served) >= 8


def test_long_prefills_beside_decodes_masks_and_cancellations(server, cases):
    def prefill(engine):
        for turn in range(2):
            assert check(server, cases["len300"], count=4, engine=engine, cache_salt=f"{engine} {turn}") == 0

    with endless(server, 2, ignore_eos=True), ThreadPoolExecutor(2) as threads:
        prefills = [threads.submit(prefill, engine) for engine in (0, 1)]
        while not all(future.done() for future in prefills):
            check(server, cases["len50"], engine=2)
            text = server.complete([9], engine=1, max_tokens=4, response_format=JSON)["choices"][0]["text"]
            assert text.lstrip()[:1] in "{"
        for future in prefills:
            future.result()
    server.wait_for_metric("latens:kv_cache_pages_in_use", 0)
    assert server.metric("vllm:request_success_total", finished_reason="abort", engine="2") == 1
    check(server, cases["len7"], engine=2)


def test_prompts_that_start_together_take_several_rounds(server, cases):
    """One request's prompts reach their engines in the same step."""
    case = cases["len300"]
    reply = server.complete(
        [[9 + i, *case["prompt"][1:]] for i in range(2)] + [case["prompt"]],
        max_tokens=4,
        cache_salt="rounds",
        **AS_IDS,
    )
    assert reply["choices"][2]["token_ids"] == case["output"][:4]


def test_engines_share_through_the_store(server, cases):
    held = {"kv_transfer_params": {"do_remote_decode": True}, "cache_salt": "store"}
    assert check(server, cases["len300"], count=1, engine=1, **held) == 0
    assert [check(server, cases["len300"], engine=engine, cache_salt="store") for engine in (2, 0)] == [
        298,
        298,
    ]
    assert server.metric("latens:kv_pool_store_failures_total") == 0


def test_each_engine_publishes_its_own_blocks(server, folder):
    prompt, context = [*range(100, 150)], zmq.Context()
    context.rcvtimeo, context.linger = PATIENCE * 1000, 0
    server.complete(prompt, max_tokens=1, engine=1, cache_salt="events")
    try:
        subscribers = [Subscriber(context, folder, engine) for engine in range(3)]
        assert [each.predict("GPU", "events", prompt) for each in subscribers] == [0, 48, 0]
    finally:
        context.destroy()


def test_host_memory_draws_a_request_and_a_dying_engine_fails_all(serve, oracle):
    case = load_cases(oracle / "kimi_linear")["len300"]
    server = serve(oracle / "kimi_linear", "-dp", 2, "--threads", 1, "--kv-offloading-size", 0.25)
    try:
        check(server, case, count=2, engine=1)
        server.http.post("/reset_prefix_cache").raise_for_status()
        assert check(server, case, count=2) == 299
        assert server.metric("latens:kv_pool_hit_tokens_total", tier="host", engine="1") == 299
        with endless(server, 0, ignore_eos=True) as connection:
            os.kill(job_of(server)[1][1], signal.SIGKILL)
            reply = connection.makefile("rb").read()
        assert reply.startswith(b"HTTP/1.1 5") and server.process.wait(20) != 0
    finally:
        server.close()
