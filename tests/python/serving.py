"""Starts `latens serve` on a free loopback port, for tests."""

import json
import os
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 120  # seconds; only a failing test waits this long
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "plm_rsh_agent", "false"]
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
}


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.005)
    return result


def environment(**extra):
    return {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")} | extra


class Server:
    """A context manager. Leaving it stops the server, which must exit with status 0."""

    def __init__(self, build_dir, model, *flags, env=None, launcher=()):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        command = [*launcher, build_dir / "latens", "serve", model, "--port", "0", *map(str, flags)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=environment(**(env or {})))
        try:
            self.name, self.url, port = wait_for(self._ready_line, "the server to start").groups()
        except BaseException:
            self.process.kill()
            raise
        self.port = int(port)
        # There is no TLS, and loading the certificates would take longer than starting a small model.
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False)

    def _ready_line(self):
        assert self.process.poll() is None, self.log()
        return re.search(r"^latens: serving (.*) at (http://.*:(\d+))\n", self.log(), re.MULTILINE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            assert self.process.wait(PATIENCE) == 0, self.log()
        finally:
            self.close()

    def close(self):
        self.http.close()
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def log(self):
        return self._log.read_text()

    def mebibytes(self, field):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) >> 10

    def client(self, api_key="none"):
        import openai  # takes a second, which tests without it need not pay

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=self.http)

    def post(self, path, engine=None, **body):
        reply = self.http.post(path, json=body, headers=engine_header(engine))
        assert reply.status_code == 200, reply.text
        return reply.json()

    def complete(self, prompt, **fields):
        """The reply to a completion, which is greedy unless `fields` say otherwise."""
        return self.post("/v1/completions", **{"prompt": prompt, "temperature": 0, **fields})

    def metric_families(self):
        return list(text_string_to_metric_families(self.http.get("/metrics").text))

    def metric(self, name, **labels):
        """Summed over the data-parallel engines, unless `labels` name one."""
        samples = [sample for family in self.metric_families() for sample in family.samples]
        found = [s for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert len(found) == len({s.labels["engine"] for s in found}) > 0, found
        return sum(s.value for s in found)

    def wait_for_metric(self, name, value, **labels):
        wait_for(lambda: self.metric(name, **labels) == value, f"{name} to be {value}")

    def settle_pool(self):
        self.wait_for_metric("latens:kv_pool_store_pending_saves", 0)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE)

    def send(self, path, engine=None, **body):
        """A connection on which the request has been sent, and nothing read."""
        connection = self.connect()
        connection.sendall(encode_request(path, body, engine))
        return connection


def engine_header(engine):
    return {} if engine is None else {"X-data-parallel-rank": str(engine)}


def encode_request(path, body, engine=None):
    content = json.dumps(body).encode()
    headers = {"Host": "localhost", "Content-Length": len(content)} | engine_header(engine)
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + content
