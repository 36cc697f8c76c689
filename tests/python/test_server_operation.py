"""The server among real clients: disconnects, limits, keys, shutdown, the log and the metrics."""

import http.client
import json
import resource
import signal
import socket
import struct

import pytest
import toy_model
from serving import encode_request, wait_for

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": [5], "max_tokens": toy_model.MAX_LENGTH - 1}  # takes minutes
RUNNING, WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"


@pytest.fixture(scope="module")
def server(serve_toy):
    limits = {
        "max-num-seqs": 2,
        "max-num-queued-reqs": 8,
        "max-num-batched-tokens": 64,
        "max-body-bytes": 10**6,
    }
    with serve_toy(*(f"--{name}={value}" for name, value in limits.items())) as running:
        yield running


def read_reply(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply


def leave(connection, reset):
    if reset:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def wait_until_idle(server):
    for gauge in (RUNNING, WAITING, "latens:kv_cache_pages_in_use", "vllm:kv_cache_usage_perc"):
        server.wait_for_metric(gauge, 0)

    def whole_queue_is_free():
        return server.http.post(COMPLETIONS, json={"prompt": [5], "n": 8, "max_tokens": 1}).status_code == 200

    wait_for(whole_queue_is_free, "the queue to empty")


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_may_leave_while_waiting_prefilling_or_decoding(server, stream, reset):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    decoding = server.send(COMPLETIONS, stream=stream, **ENDLESS)
    server.wait_for_metric(RUNNING, 1)
    prefilling = server.send(COMPLETIONS, stream=stream, prompt=[6] * 190_000)
    server.wait_for_metric(RUNNING, 2)
    waiting = server.send(COMPLETIONS, stream=stream, n=3, **ENDLESS)
    server.wait_for_metric(WAITING, 3)
    for connection, sequences in ((waiting, 3), (prefilling, 1), (decoding, 1)):
        leave(connection, reset)
        aborted += sequences
        server.wait_for_metric("vllm:request_success_total", aborted, finished_reason="abort")
    wait_until_idle(server)


def test_a_thousand_clients_leave_at_any_moment(server):
    expected = server.complete("dog")["choices"]
    large = {"prompt": "lazy dog " * 1000}  # read by a worker
    replying = {"prompt": [5] * 70, "max_tokens": 1, "echo": True, "logprobs": 20}  # written by a worker
    for i in range(1000):
        request = encode_request(COMPLETIONS, (ENDLESS, large, replying)[i % 3] | {"stream": i % 5 < 2})
        connection = server.connect()
        connection.sendall(request[: i % len(request)] if i % 7 == 0 else request)
        for _ in range(i % 4 // 2):
            server.http.get("/health")  # lets the request advance
        leave(connection, reset=i % 2)
    wait_until_idle(server)
    assert server.complete("dog")["choices"] == expected


@pytest.mark.parametrize("reset", [False, True])
def test_a_pipelined_request_hides_no_disconnect(server, reset):
    connection = server.send(COMPLETIONS, **ENDLESS)
    server.wait_for_metric(RUNNING, 1)
    connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
    server.complete("dog")
    assert server.metric(RUNNING) == 1
    leave(connection, reset)
    wait_until_idle(server)


def test_pipelined_and_http_1_0_requests_are_answered(server):
    streamed = encode_request(COMPLETIONS, {"prompt": "dog", "stream": True})
    with server.connect() as connection, connection.makefile("rb") as replies:
        old = streamed.replace(b"HTTP/1.1\r\n", b"HTTP/1.0\r\nConnection: keep-alive\r\n")
        connection.sendall(streamed + b"HEAD /version HTTP/1.1\r\n\r\n" + old)
        everything = replies.read()
    assert everything.count(b" 200 OK\r\n") == 3 and everything.count(b"data: [DONE]") == 2
    assert b'"version"' not in everything and everything.endswith(b"data: [DONE]\n\n")


def test_a_full_queue_is_refused(server):
    with server.send(COMPLETIONS, n=8, **ENDLESS):
        server.wait_for_metric(WAITING, 6)
        for prompt in ("dog", "dog " * 5000):
            reply = server.http.post(COMPLETIONS, json={"prompt": prompt})
            assert reply.status_code == 429 and "queue is full" in reply.json()["error"]["message"]
            assert reply.headers["Retry-After"]
        assert server.http.get("/health").status_code == 200
    wait_until_idle(server)


def test_a_large_body_is_refused(server):
    fits = json.dumps({"prompt": "a"}).encode().ljust(10**6)
    assert server.http.post(COMPLETIONS, content=fits).status_code == 200
    reply = server.http.post(COMPLETIONS, content=fits + b" ")
    assert reply.status_code == 413 and "--max-body-bytes" in reply.json()["error"]["message"]
    with server.connect() as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 10000000000\r\n\r\n")
        assert read_reply(connection).status == 413


def test_a_slow_reader_stalls_nobody_and_loses_nothing(server):
    finished = server.metric("vllm:request_success_total", finished_reason="length")
    request = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20}
    with server.send("/v1/chat/completions", stream=True, n=7, max_tokens=800, **request) as connection:
        server.complete("dog")
        server.wait_for_metric("vllm:request_success_total", finished + 8, finished_reason="length")
        events = read_reply(connection).read()
    assert len(events) > 6 << 20  # more than the sockets hold
    assert events.count(b'"top_logprobs"') == 7 * 800 and events.endswith(b"data: [DONE]\n\n")


def test_idle_connections_close_and_busy_ones_do_not(serve_toy):
    with serve_toy("--idle-timeout", 1) as server, server.send(COMPLETIONS, **ENDLESS):
        server.wait_for_metric(RUNNING, 1)
        with server.connect() as silent, server.connect() as unfinished:
            unfinished.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 5\r\n\r\n{")
            assert silent.recv(1) == unfinished.recv(1) == b""
        assert server.metric(RUNNING) == 1


def test_clients_wait_while_descriptors_run_out(serve_toy):
    with serve_toy() as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (40, 40))
        connections = [server.send("/tokenize", prompt="a") for _ in range(60)]
        for connection in connections:
            with connection:
                assert read_reply(connection).status == 200
        assert "accept" not in server.log()


def test_sigterm_lets_open_requests_finish(serve_toy):
    with serve_toy("--max-num-seqs", 1) as server:
        blocker = server.send(COMPLETIONS, **ENDLESS)
        server.wait_for_metric(RUNNING, 1)
        with server.send(COMPLETIONS, prompt="dog") as patient:
            server.wait_for_metric(WAITING, 1)
            server.process.terminate()
            wait_for(lambda: server.http.get("/health").status_code == 503, "the drain to begin")
            assert server.http.post(COMPLETIONS, json={"prompt": "a"}).status_code == 503
            blocker.close()
            assert json.load(read_reply(patient))["usage"]["completion_tokens"] == 16
            assert server.process.wait() == 0


@pytest.mark.parametrize(
    ("timeout", "signals"), [(0, [signal.SIGTERM]), (600, [signal.SIGINT, signal.SIGTERM])]
)
def test_the_deadline_or_a_second_signal_ends_the_drain(serve_toy, timeout, signals):
    with (
        serve_toy("--shutdown-timeout", timeout) as server,
        server.send(COMPLETIONS, **ENDLESS) as whole,
        server.send(COMPLETIONS, stream=True, **ENDLESS) as streamed,
    ):
        server.wait_for_metric(RUNNING, 2)
        for number in signals:
            server.process.send_signal(number)
        assert b"shut down before" in read_reply(streamed).read().split(b"data: ")[-2]
        assert read_reply(whole).status == 503
        assert server.process.wait() == 0


@pytest.mark.parametrize("source", ["flag", "LATENS_API_KEY", "VLLM_API_KEY"])
def test_api_keys(serve_toy, source):
    flags, env = (["--api-key", "other", "secret"], {}) if source == "flag" else ([], {source: "secret"})
    with serve_toy(*flags, env=env) as server:
        for headers in ({"Authorization": "Bearer secret"}, {"X-Api-Key": "secret"}):
            assert server.http.get("/v1/models", headers=headers).status_code == 200
        for value in ("", "Bearer", "Bearer secre", "Bearer secrets", "secret"):
            assert server.http.get("/v1/models", headers={"Authorization": value}).status_code == 401
        for path in (COMPLETIONS, COMPLETIONS + "/", "/tokenize", "/reset_prefix_cache"):
            assert server.http.post(path, json={"prompt": "a"}).json()["error"]["code"] == 401
        assert server.http.get("/health").status_code == server.http.get("/metrics").status_code == 200
        assert "secret" not in server.log()


def test_cors(serve_toy):
    ours = {"Origin": "https://ours.example"}
    with serve_toy("--allowed-origins", '["https://ours.example"]', "--api-key", "secret") as strict:
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = strict.http.options(COMPLETIONS, headers=ours | asked).raise_for_status()
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        for reply in (preflight, strict.http.get("/v1/models", headers=ours)):
            assert reply.headers["Access-Control-Allow-Origin"] == ours["Origin"]
        theirs = strict.http.options(COMPLETIONS, headers={"Origin": "https://theirs.example"} | asked)
        assert "Access-Control-Allow-Origin" not in theirs.headers


def test_the_log_has_counts_and_no_text(server):
    server.complete("confidential")
    reply = server.complete("confidential", max_tokens=3)
    server.http.post(COMPLETIONS, json={"prompt": "a", "logit_bias": {"confidential": 1}})
    prompt = reply["usage"]["prompt_tokens"]
    *_, served, refused = server.log().splitlines()
    assert (
        f"POST {COMPLETIONS} 200 id={reply['id']} prompt={prompt} cached={prompt - 1} generated=3 " in served
    )
    assert refused == f"latens: POST {COMPLETIONS} 400 param=logit_bias"
    assert "confidential" not in server.log()


def test_metrics(serve_toy):
    name = 'a "quoted" \\ näme'
    with serve_toy("--served-model-name", name) as server:
        prompt = list(range(100, 150))
        server.complete(prompt, max_tokens=4)
        server.complete(prompt[:30] + [7] * 10, max_tokens=9, logit_bias={toy_model.EOS: 100})
        for family in server.metric_families():
            assert family.type != "unknown" and family.documentation
            assert all(s.labels["model_name"] == name and s.labels["engine"] == "0" for s in family.samples)
        expected = {
            "prompt_tokens_total": 90,
            "generation_tokens_total": 5,
            "prefix_cache_queries_total": 90,
            "prefix_cache_hits_total": 30,
            "num_preemptions_total": 0,
            "request_prompt_tokens_sum": 90,
            "request_generation_tokens_sum": 5,
            "time_to_first_token_seconds_count": 2,
            "inter_token_latency_seconds_count": 3,
        }
        assert {key: server.metric(f"vllm:{key}") for key in expected} == expected
        assert server.metric("latens:prefix_cache_missed_tokens_total", reason="unseen") == 60
        for reason in ("stop", "length"):
            assert server.metric("vllm:request_success_total", finished_reason=reason) == 1
        buckets = [
            server.metric("vllm:request_generation_tokens_bucket", le=le) for le in ("1.0", "5.0", "+Inf")
        ]
        assert buckets == [1, 2, 2]
        phases = [server.metric(f"vllm:request_{x}_time_seconds_sum") for x in ("queue", "prefill", "decode")]
        assert sum(phases) == pytest.approx(server.metric("vllm:e2e_request_latency_seconds_sum"))
