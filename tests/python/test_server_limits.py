"""Who may call the server, and that no client can take it from the others."""

import http.client
import json
import os
import re
import select
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import toy_model
from hostile_requests import COMPLETIONS, MANY_CHOICES, costly_schema, encoded, head, huge_text, padded
from serving import Server, environment, wait_for

RUNNING, WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
FEW_AT_ONCE = ["--max-num-seqs", 4, "--max-num-batched-tokens", 64]


@pytest.fixture(scope="module")
def server(serve_toy):
    with serve_toy(*FEW_AT_ONCE) as running:
        yield running


def read_reply(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply


def cpu_seconds(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


# Access.


def test_a_keyless_server_answers_only_local_pages_and_names(server):
    def status(**headers):
        return server.http.get("/v1/models", headers=headers).status_code

    for origin in ("http://localhost:3000", "https://127.0.0.1", "http://[::1]:80", "tauri://app.localhost"):
        reply = server.http.get("/v1/models", headers={"Origin": origin})
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (200, origin)
    foreign = ["other.example", "localhost.other.example", "127.0.0.1.other.example", "localhost:1@a.example"]
    assert {status(Origin=f"https://{name}") for name in [*foreign, "10.0.0.1"]} == {403}
    assert {status(Host=name) for name in foreign} == {status(Origin="null")} == {403}
    assert {status(Host=name) for name in ("LOCALHOST:1", "127.0.0.1", "[::1]:8000", "0.0.0.0:1")} == {200}
    for path in ("/health", "/metrics", COMPLETIONS):
        reply = server.http.options(path, headers={"Origin": "https://other.example"})
        assert reply.status_code == 403 and "Access-Control-Allow-Origin" not in reply.headers
        assert "--allowed-origins" in reply.json()["error"]["message"]


def test_a_foreign_origin_gets_no_work_done(serve_toy):
    with serve_toy("--allowed-origins", '["https://ours.example"]') as server:
        server.complete("a lazy dog")
        for path in ("/reset_prefix_cache", COMPLETIONS):
            headers = {"Origin": "https://theirs.example", "Content-Type": "text/plain"}
            assert server.http.post(path, content='{"prompt": "a"}', headers=headers).status_code == 403
        assert server.complete("a lazy dog")["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert server.http.get("/version", headers={"Origin": "https://ours.example"}).status_code == 200


def test_other_host_names_can_be_allowed(serve_toy):
    with serve_toy("--allowed-hosts", '["llm.example"]') as server:
        assert server.http.get("/version", headers={"Host": "LLM.example:443"}).status_code == 200
        assert server.http.get("/version", headers={"Host": "other.example"}).status_code == 403


def test_a_body_without_a_key_is_refused_at_its_headers(serve_toy):
    with serve_toy("--api-key", "secret") as server, ExitStack() as connections:
        before = server.mebibytes("VmRSS")
        for framing in [b"Content-Length: 30000000", b"Transfer-Encoding: chunked"] * 2:
            connection = connections.enter_context(server.connect())
            connection.settimeout(10)
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\n" + framing + b"\r\n\r\n")
            assert read_reply(connection).status == 401
            connection.sendall(b"1c9c380\r\n" + bytes(20_000_000))
        assert server.mebibytes("VmRSS") < before + 20
        anywhere = {"Origin": "https://other.example", "Host": "other.example", "X-Api-Key": "secret"}
        assert server.http.get("/version", headers=anywhere).headers["Access-Control-Allow-Origin"] == "*"


# HTTP.


def test_bodies_may_be_chunked_announced_or_trickled(server):
    body = b'{"prompt": "dog"}'
    expected = server.post("/tokenize", prompt="dog")
    assert server.http.post("/tokenize?a=b", content=iter([body[:5], body[5:]])).json() == expected
    with server.connect() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        upgrade = ["Connection: Upgrade", "Upgrade: h2c", "Empty:"]
        for byte in head("/tokenize", len(body), "Expect: 100-continue ", *upgrade):
            connection.sendall(bytes([byte]))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert json.load(read_reply(connection)) == expected


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"\x16\x03\x01 hello", 400),
        (head("/tokenize", 2, "Transfer-Encoding: chunked") + b"{}", 400),
        (head("/tokenize", 2, "Content-Length: 3") + b"{}", 400),
        (head("/tokenize", 2, "A: " + "a" * 100_000), 431),
        (head("/tokenize", 33 << 20), 413),
    ],
    ids=["tls", "two-framings", "two-lengths", "headers", "body"],
)
def test_bad_http_is_refused_in_json(server, request_bytes, status):
    with server.connect() as connection:
        connection.sendall(request_bytes)
        reply = read_reply(connection)
        assert (reply.status, json.load(reply)["error"]["code"]) == (status, status)
        assert connection.recv(1) == b""


# One request and the others.


def test_a_costly_schema_holds_up_nobody(server):
    body = encoded(costly_schema())
    with server.connect() as costly:
        costly.sendall(head(COMPLETIONS, len(body)) + body)

        def is_answered():
            assert server.http.post(COMPLETIONS, json={"prompt": "a"}, timeout=10).status_code == 200
            return select.select([costly], [], [], 0)[0]

        wait_for(is_answered, "the schema to be refused")
        assert json.load(read_reply(costly))["error"]["message"] == "no value satisfies the schema"


@pytest.mark.parametrize("body", MANY_CHOICES, ids=["salt", "prompt"])
def test_choices_share_their_input(serve_toy, body):
    """In a new server, whose heap has no free memory that could hide the copies."""
    with serve_toy(*FEW_AT_ONCE) as server:
        before = server.mebibytes("VmRSS")
        with server.send(COMPLETIONS, **body):
            wait_for(lambda: server.metric(WAITING) > 4000, "the choices to queue")
            assert server.mebibytes("VmRSS") < before + 50
        server.wait_for_metric(WAITING, 0)
        server.wait_for_metric(RUNNING, 0)


def test_long_salts_still_keep_prefixes_apart(server):
    def cached(salt):
        return server.complete("a dog", cache_salt=salt)["usage"]["prompt_tokens_details"]["cached_tokens"]

    salt = "s" * 10_000
    assert cached(salt + "a") == cached(salt + "b") == 0 < cached(salt + "a")


def test_a_reply_that_could_never_fit_is_refused(server):
    body = {"prompt": [5] * 100_000, "n": 100, "echo": True, "logprobs": 20}
    reply = server.http.post(COMPLETIONS, json=body)
    assert reply.status_code == 400 and "--max-request-memory-bytes" in reply.json()["error"]["message"]


def test_a_stream_keeps_its_order_while_workers_write_its_prompts(server):
    body = {"prompt": [[5] * 300, [6] * 200], "n": 2, "echo": True, "logprobs": 5, "temperature": 0}
    events = server.http.post(COMPLETIONS, json=body | {"stream": True}).text.split("\n\n")[:-2]
    chunks = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    for choice in server.post(COMPLETIONS, **body)["choices"]:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert [token for chunk in own for token in chunk["logprobs"]["tokens"]] == choice["logprobs"][
            "tokens"
        ]


def test_text_far_beyond_the_context_is_not_tokenised(server):
    text = huge_text()[:12_000_000]
    before = cpu_seconds(server)
    server.post("/tokenize", prompt=text[:3_000_000])
    a_quarter = cpu_seconds(server) - before
    bodies = {
        COMPLETIONS: {"prompt": text},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text}]},
    }
    for path, body in bodies.items():
        reply = server.http.post(path, json=body)
        count = re.search(r"about (\d+) tokens, but this model's maximum context length is", reply.text)
        assert reply.status_code == 400 and int(count[1]) > 10 * toy_model.MAX_LENGTH

    # /tokenize has no limit, so only their clients' leaving can spare these.
    before = cpu_seconds(server)
    request = encoded({"prompt": text[:8_000_000]})
    for _ in range(12):
        with server.connect() as connection:
            connection.sendall(head("/tokenize", len(request)) + request)
    server.post("/tokenize", prompt="a", padding=text)
    assert cpu_seconds(server) - before < 16 * a_quarter  # half of what tokenising them would take


def test_parsed_bodies_are_bounded_and_given_back(server):
    for item, count in ((b"0", 16_000_000), (b"{}", 300_000)):
        reply = server.http.post(COMPLETIONS, content=padded(item, count))
        assert reply.status_code == 400 and "the limit is" in reply.json()["error"]["message"]
    before = server.mebibytes("VmRSS")
    assert server.http.post(COMPLETIONS, content=padded(b"0", 2_000_000)).status_code == 200
    assert server.mebibytes("VmRSS") < before + 40


def test_the_limits_are_above_what_agents_send(server):
    messages = [{"role": "user", "content": [{"type": "text", "text": "the lazy dog " * 30}]}] * 10_000
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in "abcdefghijklmnopqrst"}}
    tools = [{"name": f"f{i}", "input_schema": schema} for i in range(2000)]
    assert server.post("/v1/messages/count_tokens", messages=messages, tools=tools)["input_tokens"] > 10**6
    assert len(server.post("/detokenize", tokens=[70] * 10**6)["prompt"]) == 10**6


def test_the_largest_holders_of_memory_make_room(serve_toy):
    limits = ["--max-body-bytes", 10**6, "--max-request-memory-bytes", 4 << 20]
    with serve_toy(*limits) as server, ExitStack() as connections:
        stalled = [connections.enter_context(server.connect()) for _ in range(12)]
        for connection in stalled:
            connection.sendall(head(COMPLETIONS, 10**6) + b" " * 900_000)
        wait_for(lambda: server.log().count(f"{COMPLETIONS} 429") >= 8, "the bodies to be refused")
        assert server.complete("a dog " * 100)["choices"]

        reply = server.http.post("/detokenize", json={"tokens": [toy_model.POISON] * 20_000})
        assert reply.status_code == 400 and "over the limit" in reply.json()["error"]["message"]

        unread = {"prompt": [5], "n": 8, "max_tokens": 100_000, "logprobs": 20}
        with server.send(COMPLETIONS, stream=True, **unread):
            wait_for(lambda: f"{COMPLETIONS} 499" in server.log(), "the stream to be closed")
        reply = server.http.post(COMPLETIONS, json=unread)
        assert reply.status_code == 429 and "--max-request-memory-bytes" in reply.json()["error"]["message"]
        server.wait_for_metric(RUNNING, 0)


def test_outputs_count_while_they_wait_to_be_written(build_dir, tmp_path):
    """The client reads all that comes, but the model makes alternatives faster than they become JSON."""
    (tmp_path / "config.json").write_text(json.dumps(toy_model.CONFIG | {"vocab_size": 8192}))
    flags = [*toy_model.FLAGS, "--load-format", "dummy", "--max-logprobs", -1, "--max-body-bytes", 10**6]
    body = {"prompt": [5], "n": 32, "max_tokens": 100, "logprobs": -1, "ignore_eos": True, "stream": True}
    with Server(build_dir, tmp_path, *flags, "--max-request-memory-bytes", 16 << 20) as server:
        before = server.mebibytes("VmHWM")
        with (
            server.send(COMPLETIONS, **body) as client,
            suppress(http.client.IncompleteRead, ConnectionError),
        ):
            read_reply(client).read()
        assert server.mebibytes("VmHWM") < before + 60


def test_a_stream_that_nobody_reads_is_cancelled(serve_toy):
    endless = {"prompt": [5], "max_tokens": toy_model.MAX_LENGTH - 1, "logprobs": 20}
    with serve_toy("--idle-timeout", 1) as server, server.send(COMPLETIONS, stream=True, **endless):
        server.wait_for_metric("vllm:request_success_total", 1, finished_reason="abort")
        assert server.metric("vllm:generation_tokens_total") < 30_000


@contextmanager
def logging_to_a_pipe(build_dir, checkpoint):
    command = [build_dir / "latens", "serve", checkpoint, "--port", "0", *toy_model.FLAGS]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment()) as process:
        try:
            url = next(line for line in process.stderr if "serving" in line).split()[-1]
            with httpx.Client(base_url=url, timeout=10, trust_env=False, verify=False) as client:
                yield process.stderr, client
        finally:
            process.kill()


def test_a_log_that_is_unread_or_closed_stops_nothing(build_dir, toy_checkpoint):
    with logging_to_a_pipe(build_dir, toy_checkpoint) as (log, client):
        assert {client.get("/" + "a" * 100).status_code for _ in range(700)} == {404}
        os.read(log.fileno(), 1 << 20)
        client.get("/absent")
        assert "lines of the log were dropped" in log.readline()
        log.close()
        assert client.post(COMPLETIONS, json={"prompt": "a"}).status_code == 200


@pytest.mark.parametrize("redirection", ["2>&-", "<&- >&- 2>&-", "2>&{pipe}"])
def test_the_server_starts_without_a_log(build_dir, toy_checkpoint, redirection):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    reader, writer = os.pipe()
    os.close(reader)
    command = [
        "bash",
        "-c",
        f'exec "$@" {redirection.format(pipe=writer)}',
        "-",
        build_dir / "latens",
        "serve",
    ]
    command += [toy_checkpoint, "--port", str(port), *toy_model.FLAGS]
    with subprocess.Popen(command, pass_fds=[writer], env=environment()) as process:

        def answers():
            assert process.poll() is None
            try:
                return httpx.get(f"http://127.0.0.1:{port}/absent", trust_env=False, verify=False)
            except httpx.TransportError:
                return None

        try:
            assert wait_for(answers, "the server to start").status_code == 404
        finally:
            os.close(writer)
            process.kill()
