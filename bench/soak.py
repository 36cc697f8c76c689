"""Many clients at once for a long time, some of which leave early or send nonsense.

python bench/soak.py build/latens MODEL --dtype float32 --kv-cache-memory-bytes 16M

Every whole reply must equal the one that the same request got alone, so use float32. Memory must stay flat
after the first third, and all pages must be back at the end. The model needs a chat template.
"""

import contextlib
import json
import random
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Json, Server, count, encode_request, make_parser, save

CASES = 120
MOST_GROWTH = 0.05
WORDS = ["the", "quick", "brown", "fox", "naïve", "café", "你好", "12345", "\n", "🦊"]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "maximum": 99}},
    "required": ["name", "age"],
}
BAD_FIELDS: list[Json] = [
    {"max_tokens": -5},
    {"max_tokens": 10**9},
    {"temperature": "hot"},
    {"logit_bias": {"999999999": 1}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
    {"model": "another"},
    {"prompt": [], "messages": [{"role": 5}]},
]
Case = tuple[str, Json]


def make_case(rng: random.Random, openings: list[str]) -> Case:
    """Prompts share openings and part from them anywhere, so they hit, fork and evict."""
    opening = rng.choice(openings)
    text = opening[: rng.randrange(len(opening))] + " ".join(rng.choices(WORDS, k=rng.randint(1, 8)))
    body: Json = {"max_tokens": rng.randint(1, 40), "seed": rng.randrange(1000), "return_token_ids": True}
    body |= rng.choice([{"temperature": 0}, {"temperature": 1}, {"top_k": 5, "frequency_penalty": 0.5}])
    body |= rng.choice(
        [{}, {}, {"stop": ["e"]}, {"response_format": {"type": "json_schema", "schema": SCHEMA}}]
    )
    if rng.random() < 0.5:
        return "/v1/completions", body | {"prompt": text}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}


def answer(server: Server, case: Case, stream: bool) -> list[int]:
    with server.request(case[0], case[1] | {"stream": stream}) as reply:
        text = reply.read().decode()
    if reply.status != 200:
        raise SystemExit(f"a good request got {reply.status}: {text}")
    events = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) if stream else [text]
    choices = [choice for event in events for choice in json.loads(event).get("choices", [])]
    return [token for choice in choices for token in choice.get("token_ids") or []]


def leave_early(server: Server, case: Case, rng: random.Random) -> None:
    """In the middle of the request, while it waits, or during its reply."""
    request = encode_request(case[0], case[1] | {"stream": rng.random() < 0.7, "max_tokens": 100})
    with socket.create_connection(("127.0.0.1", server.port), timeout=rng.uniform(0.001, 2)) as connection:
        connection.sendall(request[: rng.randrange(len(request))] if rng.random() < 0.2 else request)
        with contextlib.suppress(TimeoutError):
            for _ in range(rng.randrange(6)):
                connection.recv(300)


def is_refused(server: Server, case: Case, rng: random.Random) -> bool:
    whole = json.dumps(case[1]).encode()
    bodies: list[Json | bytes] = [case[1] | rng.choice(BAD_FIELDS), whole[: rng.randrange(len(whole))]]
    with server.request(case[0], rng.choice([*bodies, rng.randbytes(50), b"[" * 20000])) as reply:
        return 400 <= reply.status < 500 and "error" in json.load(reply)


def run_client(server: Server, cases: list[tuple[Case, list[int]]], seed: int, end: float) -> Counter[str]:
    rng, outcomes = random.Random(seed), Counter[str]()
    while time.monotonic() < end:
        (case, expected), chance = rng.choice(cases), rng.random()
        if chance < 0.25:
            leave_early(server, case, rng)
            outcomes["disconnects"] += 1
        elif chance < 0.4:
            outcomes["refusals" if is_refused(server, case, rng) else "wrong"] += 1
        else:
            outcomes["answers" if answer(server, case, rng.random() < 0.5) == expected else "wrong"] += 1
    return outcomes


def resident_bytes(server: Server) -> int:
    return 1024 * int(
        re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0]
    )


def soak(server: Server, clients: int, seconds: int) -> Json:
    rng = random.Random(0)
    openings = [" ".join(rng.choices(WORDS, k=40)) for _ in range(12)]
    cases = [(case, answer(server, case, False)) for case in (make_case(rng, openings) for _ in range(CASES))]
    end, memory = time.monotonic() + seconds, []
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(run_client, server, cases, seed, end) for seed in range(clients)]
        for _ in range(3):
            time.sleep(seconds / 3)
            memory.append(resident_bytes(server))
        outcomes = sum((client.result() for client in running), Counter[str]())
    patience = time.monotonic() + 30
    while server.metrics()["latens:kv_cache_pages_in_use"] and time.monotonic() < patience:
        time.sleep(0.05)
    metrics = server.metrics()
    return {name: outcomes[name] for name in ("answers", "disconnects", "refusals", "wrong")} | {
        "preemptions": int(metrics["vllm:num_preemptions_total"]),
        "pages_in_use": int(metrics["latens:kv_cache_pages_in_use"]),
        "resident_bytes": memory,
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", help="a Hugging Face folder or repository name")
    parser.add_argument("--clients", type=count, default=64)
    parser.add_argument("--seconds", type=count, default=600)
    options, flags = parser.parse_known_args()
    with Server(options.program, options.model, flags) as server:
        results = soak(server, options.clients, options.seconds)
    results["exit_status"] = server.process.returncode
    save(options.output_json, results)
    for name, value in results.items():
        print(f"{name:16}{value}")
    first, *_, last = results["resident_bytes"]
    faults = [name for name in ("wrong", "pages_in_use", "exit_status") if results[name]]
    if faults or last > first * (1 + MOST_GROWTH):
        raise SystemExit(f"the soak failed: see {', '.join(faults) or 'resident_bytes'}")


if __name__ == "__main__":
    main()
