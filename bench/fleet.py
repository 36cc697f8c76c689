"""Agent conversations through vllm-router: hits over three servers beside one, and prefill and decode apart.

python bench/fleet.py build/latens MODEL --trace agent/*.json --shrink 16 --cache-bytes 40000000

The conversations are those of live_replay.py. The single server has the cache of the three together. Answers
are compared token for token, so give --dtype float32. The router is PyPI's vllm-router.
"""

import json
import re
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import Json, Server, count, make_parser, save
from live_replay import Turn, read_turns

BLOCK = 16
COMPUTED = "vllm:request_prefill_kv_computed_tokens"
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


def url_of(server: Server) -> str:
    return f"http://127.0.0.1:{server.port}"


@contextmanager
def routed(program: str, flags: list[str], complaints: list[str]) -> Iterator[str]:
    """Runs the router and gives its URL. Its warnings and errors go to `complaints`."""
    port = free_port()
    command = [program, "--host=127.0.0.1", f"--port={port}", *flags]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as router:
        try:
            while router.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise SystemExit(f"the router did not start:\n{log.read()[-2000:]}")
            yield f"http://127.0.0.1:{port}"
        finally:
            router.kill()
            log.seek(0)
            complaints += [line for line in log if re.search(r"WARN|ERROR|Not Found", line)]


def replay(url: str, conversations: list[list[Turn]]) -> list[Json]:
    def ask(turn: Turn) -> Json:
        body = {"prompt": turn.prompt, "max_tokens": turn.output_len, "temperature": 0, "ignore_eos": True}
        content = json.dumps(body | {"return_token_ids": True}).encode()
        request = urllib.request.Request(
            f"{url}/v1/completions", content, {"Content-Type": "application/json"}
        )
        try:
            with LOCAL.open(request) as reply:
                answer: Json = json.load(reply)
        except urllib.error.HTTPError as error:
            raise SystemExit(f"a request failed: {error.read().decode()}") from None
        return answer

    with ThreadPoolExecutor(len(conversations)) as pool:
        return [
            reply
            for replies in pool.map(lambda turns: list(map(ask, turns)), conversations)
            for reply in replies
        ]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", help="a Hugging Face folder or repository name")
    parser.add_argument("--trace", type=Path, nargs="+", required=True, metavar="FILE")
    parser.add_argument("--shrink", type=count, default=1, help="divides the lengths of prompts and replies")
    parser.add_argument("--turns", type=count, help="only the first so many of each conversation")
    parser.add_argument("--cache-bytes", type=count, required=True, help="of each of the three servers")
    parser.add_argument("--router", default="vllm-router", help="its program")
    options, flags = parser.parse_known_args()
    conversations = [read_turns(path, options.shrink, options.turns) for path in options.trace]
    servers: list[Server] = []

    def start(stack: ExitStack, shares: int, *more: str) -> Server:
        own = [f"--kv-cache-memory-bytes={shares * options.cache_bytes}", f"--block-size={BLOCK}"]
        own += ["--served-model-name=model", *more]
        servers.append(stack.enter_context(Server(options.program, options.model, [*flags, *own])))
        return servers[-1]

    def cache_aware(stack: ExitStack, _: str) -> list[str]:
        return ["--policy=cache_aware", "--worker-urls", *(url_of(start(stack, 1)) for _ in range(3))]

    def kv_aware(stack: ExitStack, _: str) -> list[str]:
        urls, sources = [], []
        for port in (free_port(), free_port(), free_port()):
            endpoint = f"tcp://[::ffff:127.0.0.1]:{port}"  # this spelling of loopback listens
            events = json.dumps({"enable_kv_cache_events": True, "endpoint": endpoint})
            urls.append(url_of(start(stack, 1, f"--kv-events-config={events}")))
            sources.append(f"--kv-event-source={urls[-1]}=tcp://127.0.0.1:{port}")
        return ["--policy=kv_aware", "--kv-event-model=model", *sources, "--worker-urls", *urls]

    def prefill_decode(stack: ExitStack, folder: str) -> list[str]:
        prefill, decode = (url_of(start(stack, 3, f"--kv-pool=file://{folder}")) for _ in range(2))
        return ["--vllm-pd-disaggregation", "--prefill", prefill, "--decode", decode]

    def summarise(name: str, replies: list[Json], complaints: list[str]) -> Json:
        prompts = [reply["usage"]["prompt_tokens"] for reply in replies]
        cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        answers = [[reply["choices"][0]["token_ids"] for reply in each] for each in (replies, alone)]
        metrics = [server.metrics() for server in servers]
        servers.clear()
        result = {
            "hit_rate": sum(cached) / sum(prompts),
            "other_answers": sum(own != other for own, other in zip(*answers, strict=True)),
            "complaints": len(complaints),
            "requests_by_server": [each[f"{COMPUTED}_count"] for each in metrics],
            "computed_by_server": [each[f"{COMPUTED}_sum"] for each in metrics],
        }
        print(f"{name}: {len(replies)} turns, {result}", *complaints[:3], sep="\n", flush=True)
        return result

    with ExitStack() as stack:
        alone = replay(url_of(start(stack, 3)), conversations)
        results = {"one_server": summarise("one_server", alone, [])}
    for mode in (cache_aware, kv_aware, prefill_decode):
        complaints: list[str] = []
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            with routed(options.router, mode(stack, folder), complaints) as url:
                replies = replay(url, conversations)
            results[mode.__name__] = summarise(mode.__name__, replies, complaints)
    save(options.output_json, results)


if __name__ == "__main__":
    main()
