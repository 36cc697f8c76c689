"""The host's time for a chat request that extends a known history, from the request's last byte to its reply.

    python bench/history.py build/latens MODEL [--tokens 100000] [FLAGS OF latens serve]

The history is an agent's: 20 tools, and rounds of reasoning, a call and this project's source as its result.
The route that counts tokens does all that a chat request does before the engine gets it.
"""

import argparse
import json
import socket
import statistics
import time
from pathlib import Path

from harness import Json, Server

ROOT = Path(__file__).resolve().parents[1]
SOURCE = "".join(path.read_text() for path in sorted(ROOT.glob("src/**/*.c")))
PROSE = "".join(path.read_text() for path in sorted(ROOT.glob("docs/**/*.md")))
FIELDS = {name: {"type": "string", "description": PROSE[:120]} for name in ("path", "pattern", "mode")}
TOOLS = [
    {"name": f"tool_{n}", "description": PROSE[n * 1500 :][:1500], "input_schema": {"properties": FIELDS}}
    for n in range(20)
]


def request(rounds: int, salt: str) -> Json:
    messages: list[Json] = [{"role": "user", "content": "Find the fault."}]
    for n in range(rounds):
        thought = {"type": "thinking", "thinking": PROSE[n * 400 :][:400], "signature": ""}
        call = {"type": "tool_use", "id": f"call_{n}", "name": "tool_0", "input": {"path": f"src/{n}.c"}}
        result = {"type": "tool_result", "tool_use_id": f"call_{n}", "content": SOURCE[n * 2000 :][:2000]}
        messages += [{"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result]}]
    return {"system": PROSE[-10000:], "tools": TOOLS, "messages": messages, "cache_salt": salt}


def count(server: Server, body: Json) -> tuple[int, float]:
    """The tokens, and the milliseconds."""
    content = json.dumps(body).encode()
    head = "POST /v1/messages/count_tokens HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content[:-1])
        time.sleep(0.02)
        start = time.perf_counter()
        connection.sendall(content[-1:])
        reply = connection.recv(1 << 16)
        milliseconds = (time.perf_counter() - start) * 1e3
        reply += connection.makefile("rb").read()
    return json.loads(reply.partition(b"\r\n\r\n")[2])["input_tokens"], milliseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--turns", type=int, default=20)
    args, flags = parser.parse_known_args()
    with Server(args.program, args.model, flags) as server:
        rounds = 1
        while count(server, request(rounds, "known"))[0] < args.tokens:
            rounds += 1 + rounds // 16
        for name in ("known", "new"):
            salts = [name if name == "known" else str(n) for n in range(args.turns)]
            runs = [count(server, request(rounds + 1 + n, salt)) for n, salt in enumerate(salts)]
            times = [milliseconds for _, milliseconds in runs]
            tokens = statistics.median_low(tokens for tokens, _ in runs)
            median = statistics.median(times)
            print(f"{name} history of {tokens} tokens: median {median:.1f} ms, least {min(times):.1f}")


if __name__ == "__main__":
    main()
