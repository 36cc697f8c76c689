"""What the benchmark scripts share: their command line, and running the program or its server."""

import argparse
import http.client
import json
import os
import random
import re
import selectors
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Self

Json = dict[str, Any]
ANY_VOCABULARY = range(10, 250)  # token ids that every model has


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Other flags go to the program. Give them last.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("program", type=program_path, help="the latens program")
    parser.add_argument("--output-json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def program_path(text: str) -> Path:
    if not os.path.isfile(text) or not os.access(text, os.X_OK):
        raise argparse.ArgumentTypeError(f"{text} is not a program; `make` builds build/latens")
    return Path(text).resolve()


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def save(path: Path | None, results: Json) -> None:
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")


def run_for_json(program: Path, *arguments: str) -> Json:
    """What a command writes to --output-json. If it fails, it has said why, and the script ends."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "results.json"
        command = [str(program), *arguments, f"--output-json={path}"]
        if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
            raise SystemExit(f"`latens {' '.join(arguments)}` failed")
        results: Json = json.loads(path.read_text())
        return results


def wait_for_peak_bytes(process: subprocess.Popen[bytes]) -> int:
    """Waits for the process to end, and returns the most memory that it had resident."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss * 1024


def completion_request(input_len: int, output_len: int, **fields: object) -> bytes:
    """Samples as `latens bench latency` does, from a prompt that shares no prefix with another."""
    body = {
        "prompt": random.choices(ANY_VOCABULARY, k=input_len),
        "cache_salt": str(random.getrandbits(64)),
        "max_tokens": output_len,
        "ignore_eos": True,
        "temperature": 1,
        "top_p": 1,
        "top_k": 0,
        "min_p": 0,
        "repetition_penalty": 1,
        "stream": True,
    }
    return encode_request("/v1/completions", body | fields)


def encode_request(path: str, body: Json) -> bytes:
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()


class Server:
    """`latens serve` on a free loopback port, for the length of a `with` block."""

    def __init__(self, program: Path, model: str, flags: list[str]) -> None:
        self.command = [str(program), "serve", model, *flags, "--host=127.0.0.1", "--port=0"]
        self.ready_seconds = 0.0  # from exec
        self.peak_bytes = 0  # known after the block

    def __enter__(self) -> Self:
        environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        start = time.perf_counter()
        self.process = subprocess.Popen(self.command, stderr=subprocess.PIPE, env=environment)
        assert self.process.stderr
        log = b""
        for line in self.process.stderr:
            log += line
            if ready := re.fullmatch(rb"latens: serving .* at http://.*:(\d+)\n", line):
                self.ready_seconds = time.perf_counter() - start
                self.port = int(ready[1])
                threading.Thread(target=self.process.stderr.read).start()  # a full pipe would stall it
                return self
        self.process.wait()
        raise SystemExit(f"the server did not start:\n{log.decode(errors='replace').rstrip()}")

    def __exit__(self, *_: object) -> None:
        os.kill(self.process.pid, signal.SIGTERM)
        self.peak_bytes = wait_for_peak_bytes(self.process)

    def request(self, path: str, body: Json | bytes | None = None) -> http.client.HTTPResponse:
        """A POST, or a GET without a body. Closing the reply closes its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, {"Connection": "close"})
        return connection.getresponse()

    def metrics(self) -> dict[str, float]:
        """By name. Of samples that differ only in their labels, the last."""
        with self.request("/metrics") as reply:
            samples = re.findall(r"^([\w:]+)\{.*\} (\S+)$", reply.read().decode(), re.MULTILINE)
        return {name: float(value) for name, value in samples}

    def time_streams(self, streams: int, input_len: int, output_len: int, **fields: object) -> float:
        """Seconds from the first request to the end of the last reply. Nothing is parsed meanwhile."""
        requests = [completion_request(input_len, output_len, **fields) for _ in range(streams)]
        replies = {socket.create_connection(("127.0.0.1", self.port)): bytearray() for _ in requests}
        with selectors.DefaultSelector() as selector:
            start = time.perf_counter()
            for connection, request in zip(replies, requests, strict=True):
                connection.sendall(request)
                selector.register(connection, selectors.EVENT_READ, connection)
            while selector.get_map():
                for key, _ in selector.select():
                    received = key.data.recv(1 << 16)
                    replies[key.data] += received
                    if not received:
                        selector.unregister(key.data)
                        key.data.close()
            seconds = time.perf_counter() - start
        for reply in replies.values():
            if b'"finish_reason":"length"' not in reply:
                raise SystemExit(f"a request failed: {reply[-400:].decode(errors='replace')}")
        return seconds
