"""GSM8K, passkey retrieval and log-likelihood, against any OpenAI-compatible server.

python bench/accuracy.py gsm8k --test test.jsonl --train train.jsonl
python bench/accuracy.py passkey --tokens 4000 32000
python bench/accuracy.py loglikelihood book.txt
"""

import argparse
import json
import math
import os
import random
import re
import sys
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from harness import Json, count, save

Case = TypeVar("Case")


class Client:
    def __init__(self, base_url: str, model: str | None, concurrency: int) -> None:
        self.base_url = base_url.rstrip("/")
        self.concurrency = concurrency
        is_local = urllib.parse.urlsplit(base_url).hostname in ("127.0.0.1", "localhost", "::1")
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
        self.model = model or self.call("/models")["data"][0]["id"]

    def call(self, path: str, body: Json | None = None) -> Json:
        url = self.base_url + path
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("OPENAI_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        try:
            request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
            with self.opener.open(request) as response:
                reply: Json = json.load(response)
                return reply
        except urllib.error.HTTPError as error:
            raise SystemExit(
                f"{url} answered {error.code}: {error.read(500).decode(errors='replace')}"
            ) from None
        except (OSError, ValueError) as error:
            raise SystemExit(f"cannot use {url}: {error}; check --base-url") from None

    def complete(self, prompt: str, max_tokens: int, **fields: Any) -> Json:
        """Greedy, and without the repetition penalty that a checkpoint may set by default."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens}
        return self.call("/completions", body | {"temperature": 0, "repetition_penalty": 1} | fields)

    def map(self, function: Callable[[Case], Json], cases: Sequence[Case]) -> list[Json]:
        results = []
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            for result in pool.map(function, cases):
                results.append(result)
                if sys.stderr.isatty():
                    end = "\n" if len(results) == len(cases) else ""
                    print(f"\r{len(results)}/{len(cases)}", end=end, file=sys.stderr, flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
        return results


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None


def share_correct(cases: list[Json]) -> float:
    return sum(bool(case["correct"]) for case in cases) / len(cases)


# GSM8K

NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def read_problems(path: Path) -> list[tuple[str, str]]:
    try:
        rows = [json.loads(line) for line in read_text(path).split("\n") if line.strip()]
        return [(row["question"], row["answer"]) for row in rows]
    except (ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path} must have a JSON question and answer on each line: {error!r}") from None


def final_number(text: str) -> Decimal | None:
    """The first number after "####", or else the last one."""
    numbers = NUMBER.findall(text.partition("####")[2])[:1] or NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def gsm8k(client: Client, options: argparse.Namespace) -> Json:
    shots, problems = (
        read_problems(options.train)[: options.shots],
        read_problems(options.test)[: options.limit],
    )
    if len(shots) < options.shots or not problems:
        raise SystemExit(f"--train needs at least {options.shots} problems, and --test at least one")
    examples = "".join(f"Question: {question}\nAnswer: {answer}\n\n" for question, answer in shots)

    def solve(problem: tuple[str, str]) -> Json:
        question, answer = problem
        reply = client.complete(
            f"{examples}Question: {question}\nAnswer:", options.max_tokens, stop=["Question:"]
        )
        text = reply["choices"][0]["text"]
        found = final_number(text)
        return {"reply": text, "correct": found is not None and found == final_number(answer)}

    cases = client.map(solve, problems)
    accuracy = share_correct(cases)
    error = math.sqrt(accuracy * (1 - accuracy) / len(cases))
    print(f"GSM8K {options.shots}-shot: {accuracy:.1%} ± {error:.1%} of {len(cases)} questions")
    return {"shots": options.shots, "accuracy": accuracy, "standard_error": error, "cases": cases}


# Passkey retrieval

FILLER = "The river runs to the sea. The hills stay where they are. Another day goes by. "


def passkey_prompt(key: int, fillers: int, depth: float) -> str:
    before = round(fillers * depth)
    return (
        f"A pass key is hidden in the text below. Find it and remember it.\n\n{FILLER * before}"
        f"The pass key is {key}. Remember it: {key} is the pass key. "
        f"{FILLER * (fillers - before)}\n\nWhat is the pass key? The pass key is"
    )


def passkey(client: Client, options: argparse.Namespace) -> Json:
    sample = 8  # fillers whose tokens are counted
    bare, filled = (
        client.complete(passkey_prompt(12345, n, 0), 1)["usage"]["prompt_tokens"] for n in (0, sample)
    )
    keys = random.Random(options.seed)

    def retrieve(trial: tuple[int, int, float]) -> Json:
        key, _, depth = trial
        reply = client.complete(passkey_prompt(*trial), 12)
        text, tokens = reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]
        correct = re.findall(r"\d+", text)[:1] == [str(key)]
        return {"key": key, "depth": depth, "prompt_tokens": tokens, "reply": text, "correct": correct}

    lengths = []
    for tokens in options.tokens:
        fillers = max(0, (tokens - bare) * sample // (filled - bare))
        depths = [i / (options.trials - 1) if options.trials > 1 else 0.5 for i in range(options.trials)]
        cases = client.map(retrieve, [(keys.randrange(10_000, 100_000), fillers, depth) for depth in depths])
        lengths.append({"tokens": tokens, "accuracy": share_correct(cases), "cases": cases})
        print(
            f"Passkey at {cases[0]['prompt_tokens']} tokens: {share_correct(cases):.1%} of {len(cases)} keys"
        )
    return {"lengths": lengths}


# Log-likelihood


def loglikelihood(client: Client, options: argparse.Namespace) -> Json:
    def score(path: Path) -> Json:
        # Not every server accepts max_tokens 0, so one token is generated and left out.
        reply = client.complete(read_text(path)[: options.max_chars], 1, echo=True, logprobs=1)
        tokens = reply["usage"]["prompt_tokens"]
        scores = (reply["choices"][0].get("logprobs") or {}).get("token_logprobs", [])[1:tokens]
        if tokens < 2 or len(scores) != tokens - 1 or None in scores:
            raise SystemExit(f"{path} is too short, or the server does not score prompts with `echo`")
        return {"file": str(path), "tokens": len(scores), "nats_per_token": math.fsum(scores) / len(scores)}

    cases = client.map(score, options.documents)
    tokens = sum(case["tokens"] for case in cases)
    mean = sum(case["nats_per_token"] * case["tokens"] for case in cases) / tokens
    for case in [*cases, {"file": "All", "tokens": tokens, "nats_per_token": mean}]:
        print(f"{case['file']}: {case['nats_per_token']:.5f} nats per token over {case['tokens']} tokens")
    return {"tokens": tokens, "nats_per_token": mean, "cases": cases}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True, metavar="MEASURE")

    def add(measure: Callable[[Client, argparse.Namespace], Json], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(measure.__name__, help=summary, description=summary)
        command.set_defaults(measure=measure)
        command.add_argument("--base-url", default="http://127.0.0.1:8000/v1", help="default: %(default)s")
        command.add_argument("--model", help="default: the first that the server lists")
        command.add_argument("--concurrency", type=count, default=8, help="requests at a time")
        command.add_argument("--output-json", type=Path, metavar="FILE", help="also write every case here")
        return command

    command = add(gsm8k, "school arithmetic, after worked examples")
    command.add_argument("--test", type=Path, required=True, help="JSON lines with a question and an answer")
    command.add_argument("--train", type=Path, required=True, help="the same, for the examples")
    command.add_argument("--shots", type=count, default=5, help="how many examples")
    command.add_argument("--limit", type=count, help="only the first so many questions")
    command.add_argument("--max-tokens", type=count, default=256, help="for each answer")
    command = add(passkey, "finding a number in a long text")
    command.add_argument("--tokens", type=count, nargs="+", default=[4000], help="prompt lengths")
    command.add_argument("--trials", type=count, default=10, help="depths at each length")
    command.add_argument("--seed", type=int, default=0, help="for the keys")
    command = add(loglikelihood, "the mean log-probability of the tokens of documents")
    command.add_argument("documents", type=Path, nargs="+", help="text files, each one prompt")
    command.add_argument("--max-chars", type=count, help="only the start of each")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    client = Client(options.base_url, options.model, options.concurrency)
    results = options.measure(client, options)
    save(options.output_json, {"measure": options.measure.__name__, "model": client.model, **results})


if __name__ == "__main__":
    main()
