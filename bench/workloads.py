"""Makes a random checkpoint, starts an OpenAI-compatible server on it, and times twelve workloads over HTTP.

    python bench/workloads.py k2-rank FOLDER -- build/latens serve
    python bench/workloads.py k2-rank FOLDER -- vllm serve

The command gets the folder, the port and the benchmark's flags. A folder that has a config is used as it is.
Prompts are seeded token ids, so every engine gets the same ones.
"""

import argparse
import contextlib
import csv
import http.client
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Json, count, save
from model_shapes import SHAPES, config_of

HERE = Path(__file__).parent
FLAGS = ["--max-num-seqs", "256", "--gpu-memory-utilization", "0.9", "--served-model-name", "m"]
Tokens = list[int]
Figures = Iterator[tuple[str, float]]  # a name that ends with its unit, and the figure


class Client:
    def __init__(self, port: int, vocabulary: int, shrink: int) -> None:
        self.port, self.vocabulary, self.shrink = port, vocabulary, shrink

    def scaled(self, size: int) -> int:
        return max(size // self.shrink, 2)

    def tokens(self, size: int) -> Tokens:
        return random.choices(range(2, self.vocabulary), k=self.scaled(size))

    def send(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            return reply.status, reply.read()

    def ask(self, prompt: Tokens | list[Tokens], size: int, **fields: object) -> tuple[float, Json]:
        """The seconds from sending a completion to the end of its reply, and the reply."""
        request = dict(model="m", prompt=prompt, max_tokens=size, temperature=1, ignore_eos=True) | fields
        body = json.dumps(request).encode()
        start = time.perf_counter()
        status, content = self.send("/v1/completions", body)
        seconds = time.perf_counter() - start
        reply = json.loads(content) if status == 200 else None
        if not reply or reply["usage"]["completion_tokens"] != size * len(reply["choices"]):
            raise SystemExit(f"a request failed: {content[:400].decode(errors='replace')}")
        return seconds, reply

    def best(self, rounds: int, make_prompt: Callable[[], Tokens | list[Tokens]], size: int) -> float:
        return min(self.ask(make_prompt(), size)[0] for _ in range(rounds))


def time_together(work: Callable[..., object], *arguments: Sequence[object]) -> float:
    with ThreadPoolExecutor(len(arguments[0])) as pool:
        start = time.perf_counter()
        list(pool.map(work, *arguments))
        return time.perf_counter() - start


def decode(client: Client) -> Figures:
    """Prompts of 32 tokens that get 128."""
    size = client.scaled(128)
    for batch in (1, 8, 32, 128, 256):

        def prompts(batch: int = batch) -> list[Tokens]:
            return [client.tokens(32) for _ in range(batch)]

        client.ask(prompts(), client.scaled(8))
        yield f"batch-{batch}-tokens/s", batch * size / client.best(3 if batch < 32 else 2, prompts, size)


def prefill(client: Client) -> Figures:
    yield "prefill-1024-ms", 1000 * client.best(4, lambda: client.tokens(1024), 1)
    yield "prefill-8192-ms", 1000 * client.best(3, lambda: client.tokens(8192), 1)


def long(client: Client) -> Figures:
    history = client.tokens(90000)
    yield "prefill-90000-ms", 1000 * client.ask(history, 1)[0]
    first = client.best(5, lambda: history + client.tokens(640), 1)
    yield "640-on-90000-ms", 1000 * first
    whole = client.best(2, lambda: history + client.tokens(640), 201)
    yield "decode-at-90000-tokens/s", 200 / (whole - first)


def shared(client: Client) -> Figures:
    """64 requests with 32,000 tokens in common and 64 of their own, that get 128."""
    history, size = client.tokens(32000), client.scaled(128)
    client.ask(history, 1)
    rounds = [[history + client.tokens(64) for _ in range(64)] for _ in range(2)]
    seconds = min(time_together(client.ask, prompts, [size] * 64) for prompts in rounds)
    yield "64-sharing-32000-tokens/s", 64 * size / seconds


def agents(client: Client) -> Figures:
    """16 conversations of 32,000 tokens, with four turns of 640 new tokens that get 100 to 300."""
    histories = [client.tokens(32000) for _ in range(16)]
    time_together(client.ask, histories, [1] * 16)
    turns = [
        [(client.tokens(640), client.scaled(random.randint(100, 300))) for _ in range(4)] for _ in histories
    ]

    def converse(history: Tokens, own_turns: list[tuple[Tokens, int]]) -> None:
        for addition, size in own_turns:
            history = history + addition
            history += client.ask(history, size, return_token_ids=True)[1]["choices"][0]["token_ids"]

    generated = sum(size for own_turns in turns for _, size in own_turns)
    yield "16-agents-tokens/s", generated / time_together(converse, histories, turns)


WORKLOADS = {work.__name__: work for work in (decode, prefill, long, shared, agents)}


@contextlib.contextmanager
def running(command: list[str], client: Client) -> Iterator[float]:
    """Runs the server, and gives the seconds that it took to be ready."""
    start = time.perf_counter()
    with subprocess.Popen([*command, "--port", str(client.port)], stdout=sys.stderr) as server:
        try:
            while True:
                if server.poll() is not None:
                    raise SystemExit("the server did not start")
                with contextlib.suppress(ConnectionError):
                    if client.send("/health")[0] == 200:
                        break
                time.sleep(0.05)
            yield time.perf_counter() - start
        finally:
            server.terminate()


def recorded_peer(shape: str) -> dict[str, float]:
    lines = (HERE / "results/workloads_vllm.tsv").read_text().splitlines()
    rows = csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t")
    return {row["workload"]: float(row["vllm"]) for row in rows if row["shape"] == shape}


def measure(options: argparse.Namespace, client: Client, peer: dict[str, float]) -> Json:
    length = ["--max-model-len", str(max(131072 // options.shrink, 512))]
    command = [*options.command, str(options.folder), *length, *FLAGS, *SHAPES[options.shape].flags]
    figures, speedups = {}, []
    with running(command, client) as ready:
        print(f"{'ready-s':28}{ready:10.1f}")
        for work in options.only:
            random.seed(work)
            for name, figure in WORKLOADS[work](client):
                figures[name] = figure
                line = f"{name:28}{figure:10.1f}"
                if name in peer:
                    speedups.append(peer[name] / figure if name.endswith("-ms") else figure / peer[name])
                    line += f"{speedups[-1]:8.2f} times vLLM as recorded on an H100"
                print(line, flush=True)
    results = {"shape": options.shape, "ready_seconds": ready, "figures": figures}
    if speedups:
        results["speedup"] = statistics.geometric_mean(speedups)
        print(f"{'geometric mean':38}{results['speedup']:8.2f}")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path, help="where the checkpoint is, or goes")
    parser.add_argument(
        "command", nargs="+", help="starts the server; with dummy weights only a config is written"
    )
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--shrink", type=count, default=1, metavar="N", help="divide all lengths, for a trial"
    )
    parser.add_argument("--output-json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()

    config_file, config = options.folder / "config.json", config_of(options.shape, {})
    if not config_file.exists() and {"dummy", "--load-format=dummy"} & set(options.command):
        options.folder.mkdir(parents=True, exist_ok=True)
        save(config_file, config)
    elif not config_file.exists():
        subprocess.run(
            [sys.executable, HERE / "random_checkpoint.py", options.shape, options.folder], check=True
        )
    found = json.loads(config_file.read_text())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        client = Client(probe.getsockname()[1], found.get("text_config", found)["vocab_size"], options.shrink)
    overridden = any(word.replace("_", "-").startswith("--hf-overrides") for word in options.command)
    peer = recorded_peer(options.shape) if found == config and options.shrink == 1 and not overridden else {}
    save(options.output_json, measure(options, client, peer))


if __name__ == "__main__":
    main()
