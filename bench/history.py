"""The host's time for a chat request that extends a known history, from the request's last byte to the
first of its reply.

    python bench/history.py build/latens MODEL [--tokens 100000] [FLAGS OF latens serve]

A history is an agent's: tools, and rounds of reasoning, a call and this project's source as its result. Each
request adds one round. The routes that render a prompt do all that a chat request does before the engine gets
it, and then write its ids, which must be those of a history that is not known.
"""

import json
import socket
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import harness
from harness import Json, Server

ROOT = Path(__file__).resolve().parents[1]
SOURCE = "".join(path.read_text() for path in sorted(ROOT.glob("src/**/*.c")))
PROSE = "".join(path.read_text() for path in sorted(ROOT.glob("docs/**/*.md")))
SYSTEM, TASK = PROSE[-10000:], {"role": "user", "content": "Find the fault."}
FIELDS = {name: {"type": "string", "description": PROSE[:120]} for name in ("path", "pattern", "mode")}
SCHEMA = {"type": "object", "properties": FIELDS}


class Shape(NamedTuple):
    tools: int
    thought: int  # characters, like the result
    result: int


SHAPES = {
    "agent": Shape(tools=20, thought=400, result=2000),
    "long": Shape(tools=20, thought=4000, result=30000),
    "short": Shape(tools=2, thought=20, result=40),
    "tools": Shape(tools=160, thought=400, result=2000),
}


class Round(NamedTuple):
    id: str
    thought: str
    arguments: Json
    result: str


def make_round(n: int, shape: Shape) -> Round:
    thought, result = (
        text[n * size % (len(text) - size) :][:size]
        for text, size in [(PROSE, shape.thought), (SOURCE, shape.result)]
    )
    return Round(f"call_{n}", thought, {"path": f"src/{n}.c"}, result)


def chat_body(tools: list[Json], rounds: list[Round]) -> Json:
    messages: list[Json] = [{"role": "system", "content": SYSTEM}, TASK]
    for r in rounds:
        function = {"name": "tool_0", "arguments": json.dumps(r.arguments)}
        call = {"id": r.id, "type": "function", "function": function}
        messages += [{"role": "assistant", "reasoning": r.thought, "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": r.id, "content": r.result}]
    functions = [{"type": "function", "function": tool | {"parameters": SCHEMA}} for tool in tools]
    return {"tools": functions, "messages": messages}


def messages_body(tools: list[Json], rounds: list[Round]) -> Json:
    messages: list[Json] = [TASK]
    for r in rounds:
        thought = {"type": "thinking", "thinking": r.thought, "signature": ""}
        call = {"type": "tool_use", "id": r.id, "name": "tool_0", "input": r.arguments}
        result = {"type": "tool_result", "tool_use_id": r.id, "content": r.result}
        messages += [{"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result]}]
    tools = [tool | {"input_schema": SCHEMA} for tool in tools]
    return {"system": SYSTEM, "tools": tools, "messages": messages, "max_tokens": 1}


def responses_body(tools: list[Json], rounds: list[Round]) -> Json:
    items: list[Json] = [TASK]
    for r in rounds:
        call = {"call_id": r.id, "name": "tool_0", "arguments": json.dumps(r.arguments)}
        items += [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": r.thought}]}]
        items += [{"type": "function_call"} | call]
        items += [{"type": "function_call_output", "call_id": r.id, "output": r.result}]
    tools = [{"type": "function"} | tool | {"parameters": SCHEMA} for tool in tools]
    return {"instructions": SYSTEM, "tools": tools, "input": items}


PROTOCOLS = {"chat/completions": chat_body, "messages": messages_body, "responses": responses_body}


def render(
    server: Server, protocol: str, shape: Shape, rounds: list[Round], salt: str
) -> tuple[list[int], float]:
    """The ids, and the milliseconds."""
    tools = [{"name": f"tool_{n}", "description": PROSE[n * 500 :][:1500]} for n in range(shape.tools)]
    body = PROTOCOLS[protocol](tools, rounds) | {"cache_salt": salt}
    request = harness.encode_request(f"/v1/{protocol}/render", body)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(request[:-1])
        time.sleep(0.01)
        start = time.perf_counter()
        connection.sendall(request[-1:])
        reply = connection.recv(1 << 16)
        milliseconds = (time.perf_counter() - start) * 1e3
        reply += connection.makefile("rb").read()
    answer = json.loads(reply.partition(b"\r\n\r\n")[2])
    if "token_ids" not in answer:
        raise SystemExit(f"a request failed: {answer}")
    return answer["token_ids"], milliseconds


def measure(server: Server, protocol: str, shape: Shape, tokens: int, turns: int) -> Json:
    salt, rounds = f"{protocol} {shape}", [make_round(0, shape)]
    while (count := len(render(server, protocol, shape, rounds, salt)[0])) < tokens:
        more = 1 + len(rounds) * (tokens - count) // tokens
        rounds += [make_round(n, shape) for n in range(len(rounds), len(rounds) + more)]
    times = []
    for _ in range(turns):
        rounds.append(make_round(len(rounds), SHAPES["agent"]))
        ids, milliseconds = render(server, protocol, shape, rounds, salt)
        times.append(milliseconds)
    new_ids, new_milliseconds = render(server, protocol, shape, rounds, f"new {salt}")
    if ids != new_ids:
        raise SystemExit("a known history has other ids than a new one")
    return {
        "tokens": count,
        "rounds": len(rounds),
        "known_ms": statistics.median(times),
        "new_ms": new_milliseconds,
    }


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=harness.count, default=100_000)
    parser.add_argument("--num-iters", type=harness.count, default=11)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    args, flags = parser.parse_known_args()
    results = {}
    with Server(args.program, args.model, flags) as server:
        for shape, protocol in ((shape, protocol) for shape in args.shapes for protocol in args.protocols):
            r = results[f"{shape} {protocol}"] = measure(
                server, protocol, SHAPES[shape], args.tokens, args.num_iters
            )
            print(
                f"{shape:6} {protocol:17} {r['tokens']} tokens in {r['rounds']:4} rounds: "
                f"known {r['known_ms']:.1f} ms, new {r['new_ms']:.1f} ms"
            )
    harness.save(args.output_json, results)


if __name__ == "__main__":
    main()
