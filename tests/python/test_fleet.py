"""What routers send and read."""

import json
from contextlib import ExitStack

import pytest

MESSAGES = [{"role": "user", "content": "The quick brown fox"}]
REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}


@pytest.fixture(scope="module")
def server(serve_toy):
    with serve_toy("--scheduling-policy", "priority", "--max-num-seqs", 1) as running:
        yield running


def test_render_gives_the_tokens_that_would_be_read(server):
    for path, body in (
        ("/v1/chat/completions", {"messages": MESSAGES}),
        ("/v1/completions", {"prompt": "fox"}),
    ):
        steps = server.metric("latens:steps_total")
        rendered = server.post(f"{path}/render", **body, max_tokens=3)
        assert server.metric("latens:steps_total") == steps
        reply = server.post(path, **body, max_tokens=3, return_token_ids=True)
        (rendered,) = [rendered] if "messages" in body else rendered
        assert (
            rendered["token_ids"]
            == (reply if "messages" in body else reply["choices"][0])["prompt_token_ids"]
        )
        assert rendered["sampling_params"]["max_tokens"] == 3
    chat = server.post("/v1/chat/completions/render", messages=MESSAGES)["token_ids"]
    assert server.post("/v1/messages/render", messages=MESSAGES, max_tokens=1)["token_ids"] == chat
    assert server.post("/v1/responses/render", input=MESSAGES)["token_ids"] == chat
    assert [one["token_ids"] for one in server.post("/v1/completions/render", prompt=[[5], [6, 7]])] == [
        [5],
        [6, 7],
    ]
    assert server.http.post("/v1/completions/render", json={"prompt": "a", "top_p": 7}).status_code == 400


def test_a_request_id_names_the_reply(server):
    def ask(**headers):
        return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)

    reply = ask(**{"X-Request-Id": "pod-1:8000_abc"})
    assert (reply.headers["X-Request-Id"], reply.json()["id"]) == ("pod-1:8000_abc", "cmpl-pod-1:8000_abc")
    reply = ask()
    assert reply.json()["id"] == "cmpl-" + reply.headers["X-Request-Id"]
    reply = ask(**{"X-Request-Id": 'a"b'})
    assert (
        reply.headers["X-Request-Id"] == 'a"b' and '"' not in reply.json()["id"] and 'a"b' not in server.log()
    )
    assert server.http.get("/nowhere", headers={"X-Request-Id": "x"}).headers["X-Request-Id"] == "x"


def test_lower_priorities_go_first(server):
    """The later of two equal prompts finds the earlier in the cache."""
    with ExitStack() as stack:
        blocker = server.send("/v1/completions", prompt=[9], max_tokens=100_000, ignore_eos=True)
        server.wait_for_metric("vllm:num_requests_running", 1)
        waiting = []
        for priority in (3, -2):
            waiting.append(
                stack.enter_context(
                    server.send("/v1/completions", prompt=[11] * 9, max_tokens=1, priority=priority)
                )
            )
            server.wait_for_metric("vllm:num_requests_waiting", len(waiting))
        assert server.http.get("/load").json() == {"server_load": 3}
        blocker.close()
        bodies = []
        for connection in waiting:
            with connection.makefile("rb") as stream:
                head = b"".join(iter(stream.readline, b"\r\n")).lower()
                bodies.append(json.loads(stream.read(int(head.split(b"content-length:")[1].split()[0]))))
    assert [body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in bodies] == [8, 0]


def test_metrics_for_routers_and_dashboards(serve_toy):
    with serve_toy("--block-size", 32) as server:
        for _ in range(2):
            server.complete([7] * 40, max_tokens=5, ignore_eos=True)
        blocks = f"{server.metric('latens:kv_cache_pages'):.0f}"
        assert server.metric("vllm:cache_config_info", block_size="32", num_gpu_blocks=blocks) == 1
        expected = {
            "prompt_tokens_cached_total": 39,
            "request_prefill_kv_computed_tokens_sum": 41,
            "request_max_num_generation_tokens_sum": 10,
            "request_params_max_tokens_sum": 10,
            "request_params_n_sum": 2,
            "iteration_tokens_total_sum": 41 + 2 * 4,
            "iteration_tokens_total_count": 10,
        }
        assert {name: server.metric(f"vllm:{name}") for name in expected} == expected
        assert server.metric("vllm:iteration_tokens_total_bucket", le="32.0") == 9
        assert server.metric("vllm:prompt_tokens_by_source_total", source="local_compute") == 41


def test_a_prefill_reply_waits_for_the_store_and_the_decode_server_computes_one_token(serve_toy, tmp_path):
    """The prefill server can stage only two chunks at a time."""
    prompt, pool = [5 + i * i % 300 for i in range(3000)], ["--kv-pool", f"file://{tmp_path}"]
    with serve_toy(*pool, "--kv-offloading-size", 0.0003) as prefill, serve_toy(*pool) as decode:
        params = prefill.complete(prompt, max_tokens=1, kv_transfer_params=REMOTE_DECODE)[
            "kv_transfer_params"
        ]
        assert len(list(tmp_path.glob("*/*.kv"))) == 3000 // 256 + 2
        reply = decode.complete(prompt, max_tokens=8, kv_transfer_params=params)
        assert params["do_remote_prefill"] and "kv_transfer_params" not in reply
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 2999
        assert reply["choices"] == decode.complete(prompt, max_tokens=8, cache_salt="cold")["choices"]


def test_prefill_without_a_store_is_warned_of(server):
    server.complete([5, 6], max_tokens=1, kv_transfer_params=REMOTE_DECODE)
    assert "the same --kv-pool" in server.log()
