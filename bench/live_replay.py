"""Agent conversations against a running model: prefix hits beside the ideal, and the times that clients see.

python bench/live_replay.py build/latens MODEL --trace agent/*.json --shrink 16 --speculative-config ...

The traces are kv-cache-tester's. Each conversation has a client of its own, which sends its turns without
pauses. A block's hash id stands for random tokens, so replies do not come back in later prompts. The ideal is
the longest prefix that a prompt shares with an earlier one, short of its last token.
"""

import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path

from harness import ANY_VOCABULARY, Json, Server, count, make_parser, save


@dataclass
class Turn:
    prompt: list[int]
    output_len: int
    ideal: int


def read_turns(path: Path, shrink: int, most: int | None) -> list[Turn]:
    try:
        trace = json.loads(path.read_text(encoding="utf-8-sig"))
        size = max(trace["block_size"] // shrink, 1)
        requests = [(r["hash_ids"], r["out"]) for r in trace["requests"] if r.get("hash_ids")][:most]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path} is not a kv-cache-tester trace: {error!r}") from None
    blocks = {
        i: random.Random(f"{path.name} {i}").choices(ANY_VOCABULARY, k=size)
        for ids, _ in requests
        for i in ids
    }
    turns: list[Turn] = []
    for ids, output_len in requests:
        prompt = [token for i in ids for token in blocks[i]]
        ideal = max((len(commonprefix([prompt[:-1], turn.prompt])) for turn in turns), default=0)
        turns.append(Turn(prompt, max(output_len // shrink, 2), ideal))
    return turns


def time_turn(server: Server, salt: str, turn: Turn) -> tuple[float, float]:
    """Seconds to the first token, and on average between the others."""
    body = {"prompt": turn.prompt, "max_tokens": turn.output_len, "cache_salt": salt, "temperature": 0}
    start = time.perf_counter()
    with server.request(
        "/v1/completions", body | {"ignore_eos": True, "stream": True, "return_token_ids": True}
    ) as reply:
        lines = [(time.perf_counter(), line) for line in reply if line.strip()]
    times = [moment for moment, line in lines if b'"token_ids"' in line]
    if not any(b'"finish_reason":"length"' in line for _, line in lines):
        raise SystemExit(f"a request failed: {lines[-1][1].decode()}")
    return times[0] - start, (times[-1] - times[0]) / (turn.output_len - 1)


def percentiles(seconds: list[float]) -> Json:
    return {
        "median": statistics.median(seconds),
        "p90": sorted(seconds)[len(seconds) * 9 // 10],
        "max": max(seconds),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", help="a Hugging Face folder or repository name")
    parser.add_argument("--trace", type=Path, nargs="+", required=True, metavar="FILE")
    parser.add_argument("--shrink", type=count, default=1, help="divides the lengths of prompts and replies")
    parser.add_argument("--turns", type=count, help="only the first so many of each conversation")
    options, flags = parser.parse_known_args()
    conversations = [read_turns(path, options.shrink, options.turns) for path in options.trace]
    turns = [turn for conversation in conversations for turn in conversation]
    if not turns:
        raise SystemExit("the traces have no requests")

    with (
        Server(options.program, options.model, flags) as server,
        ThreadPoolExecutor(len(conversations)) as pool,
    ):
        timed = pool.map(
            lambda i: [time_turn(server, str(i), turn) for turn in conversations[i]],
            range(len(conversations)),
        )
        first, between = map(
            list, zip(*(times for conversation in timed for times in conversation), strict=True)
        )
        metrics = server.metrics()
    queries = metrics["vllm:prefix_cache_queries_total"]
    results: Json = {
        "turns": len(turns),
        "shrink": options.shrink,
        "prompt_tokens": int(queries),
        "hit_rate": metrics["vllm:prefix_cache_hits_total"] / queries if queries else 0,
        "ideal_hit_rate": sum(turn.ideal for turn in turns) / sum(len(turn.prompt) for turn in turns),
        "guesses": int(metrics.get("vllm:spec_decode_num_draft_tokens_total", 0)),
        "guesses_accepted": int(metrics.get("vllm:spec_decode_num_accepted_tokens_total", 0)),
        "first_token_seconds": percentiles(first),
        "inter_token_seconds": percentiles(between),
    }
    longest, hits, ideal = (
        max(len(turn.prompt) for turn in turns),
        results["hit_rate"],
        results["ideal_hit_rate"],
    )
    print(f"{len(turns)} turns at 1/{options.shrink} of their length, the longest of {longest} tokens")
    print(f"Prefix hits: {hits:.2%} of {queries:.0f} tokens, ideal {ideal:.2%}")
    print(f"Guesses accepted: {results['guesses_accepted']} of {results['guesses']}")
    for label, name in ("First token", "first_token_seconds"), ("Between tokens", "inter_token_seconds"):
        print(f"{label}: " + ", ".join(f"{key} {value * 1e3:.1f} ms" for key, value in results[name].items()))
    save(options.output_json, results)


if __name__ == "__main__":
    main()
