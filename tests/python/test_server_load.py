"""The server under load. These take half a minute each, so they run only with --exhaustive.
`make test-threads` runs the first under ThreadSanitizer, whose reports make the server exit with an error."""

import contextlib
import itertools
import json
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import httpx
import pytest
from hostile_requests import COMPLETIONS, MANY_CHOICES, costly_schema, encoded, head, huge_text, padded
from redis_server import RedisServer

SECONDS = 30


@pytest.fixture(autouse=True)
def on_request(request):
    if not request.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")


def repeat(seconds, actions):
    """Calls each action over and over, in a thread of its own. Returns the list of results of each."""
    end = time.monotonic() + seconds

    def loop(action):
        return [action() for _ in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())]

    with ThreadPoolExecutor(len(actions)) as threads:
        return list(threads.map(loop, actions))


def streamed_text(server, **body):
    events = server.http.post(COMPLETIONS, json=body | {"stream": True}).text.split("\n\n")
    assert events[-2:] == ["data: [DONE]", ""], events[-3:]
    return "".join(json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events[:-2])


def mixed_request(rng):
    words = " ".join(rng.choice(["the", "lazy", "dog"]) for _ in range(20))
    text = f"{rng.randrange(12)} " + "a quick brown fox " * rng.choice([1, 60, 150]) + words
    messages = [{"role": "user", "content": text}]
    schema = {"type": "json_schema", "schema": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 3}}
    path, body = rng.choice(
        [
            (COMPLETIONS, {"prompt": [text, words], "n": 2}),
            (COMPLETIONS, {"prompt": text[:400], "echo": True, "logprobs": 5, "n": 2}),
            (COMPLETIONS, {"prompt": text, "padding": "a" * rng.choice([200_000, 7_000_000])}),
            ("/v1/chat/completions", {"messages": messages, "response_format": schema, "n": 2}),
            ("/v1/messages", {"messages": messages}),
            ("/v1/responses", {"input": messages, "max_output_tokens": 12}),
        ]
    )
    return path, body | {"max_tokens": 12, "stream": rng.random() < 0.5}


@pytest.mark.parametrize("store", ["folder", "redis"])
def test_every_thread_works_at_once(serve_toy, tmp_path, store):
    """Drafts, masks, preemption, both tiers of the pool, every lane of workers, and clients that leave."""
    flags = ["--threads", 2, "--kv-cache-memory-bytes", "3M", "--max-model-len", 4096]
    flags += ["--kv-offloading-size", 0.004]
    flags += ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}']
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(RedisServer()).url if store == "redis" else f"file://{tmp_path}"
        server = stack.enter_context(serve_toy(*flags, "--kv-pool", url))

        def client(rng):
            path, body = mixed_request(rng)
            if rng.random() < 0.3:
                with server.send(path, **body):
                    time.sleep(rng.random() / 20)
            else:
                assert server.http.post(path, json=body).status_code == 200

        def operator():
            for path in ("/health", "/metrics") * 10:
                server.http.get(path).raise_for_status()
                time.sleep(0.05)
            server.http.post("/reset_prefix_cache").raise_for_status()

        clients = [lambda rng=rng: client(rng) for rng in map(random.Random, range(8))]
        repeat(SECONDS / 2, [operator, *clients])
        assert server.metric("latens:kv_pool_store_written_bytes_total") > 0
        assert server.metric("vllm:external_prefix_cache_hits_total") > 0
        assert server.metric("vllm:request_success_total", finished_reason="abort") > 0


def time_health(url):
    """For a process of its own, which need not wait for the threads that send."""
    with httpx.Client(trust_env=False, verify=False) as client:

        def ask():
            time.sleep(0.02)
            return client.get(f"{url}/health").raise_for_status().elapsed.total_seconds()

        return repeat(SECONDS, [ask])[0]


def test_the_worst_requests_under_a_4_gib_cap(serve_toy):
    with serve_toy("--idle-timeout", 2, "--max-num-queued-reqs", 3 * 4096) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (4 << 30, 4 << 30))
        ordinary = {"prompt": "the lazy dog", "max_tokens": 40, "temperature": 0}
        expected = streamed_text(server, **ordinary)

        def attacker(path, body, stay, missing_bytes=0):
            request = head(path, len(encoded(body)) + missing_bytes) + encoded(body)

            def attack():
                with server.connect() as connection, contextlib.suppress(ConnectionError):
                    connection.sendall(request)
                    time.sleep(stay)

            return attack

        text = huge_text()
        unread = {"prompt": [5], "max_tokens": 100_000, "logprobs": 20, "stream": True}
        attackers = [
            attacker(COMPLETIONS, costly_schema(), 0.5),
            *(attacker(COMPLETIONS, body, 1) for body in MANY_CHOICES),
            attacker(COMPLETIONS, {"prompt": text}, 0.3),
            attacker("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}, 2),
            attacker("/tokenize", {"prompt": text}, 1),
            attacker(COMPLETIONS, padded(b"0", 16_000_000), 1),
            attacker(COMPLETIONS, padded(b"0", 4_000_000), 2),
            attacker(COMPLETIONS, padded(b"{}", 260_000), 1),
            attacker(COMPLETIONS, unread, 5),
            *[attacker(COMPLETIONS, bytes(31 << 20), 5, missing_bytes=1)] * 40,
            *[attacker(COMPLETIONS, bytes(3 << 20), 5, missing_bytes=1)] * 40,
        ]

        with ProcessPoolExecutor(1) as probe:
            pending = probe.submit(time_health, server.url)
            texts, *_ = repeat(SECONDS, [lambda: streamed_text(server, **ordinary), *attackers])
            waits = pending.result()
        print(f"/health: {len(waits)} answers, the slowest in {max(waits):.3f} s; {len(texts)} streams")
        assert set(texts) == {expected} and "out of memory" not in server.log()
        assert max(waits) < 0.1
