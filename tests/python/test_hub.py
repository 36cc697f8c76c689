"""Downloads from a mock of the Hub on loopback, and the cache that is shared with huggingface_hub."""

import contextlib
import hashlib
import http.server
import json
import os
import pty
import random
import re
import subprocess
import threading
import time
import urllib.parse
from pathlib import Path

import filelock
import huggingface_hub
import pytest

REPOSITORY = "owner/model"
CACHED = "models--owner--model"
INDEX = "model.safetensors.index.json"
WEIGHTS = random.Random(0).randbytes(2_500_000)
FILES = {
    "config.json": b"{}",
    "tokenizer.json": b"[1]",
    "chat_template.jinja": b"",
    "model.safetensors": WEIGHTS,
}


def etag(name, content):
    if name.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers as the Hub does: large files redirect to a storage host, and others to a path of its own."""

    def log_message(self, *arguments):
        pass

    def reply(self, status, headers=None, body=b"", length=None):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body) if length is None else length,
            **(headers or {}),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def do_GET(self):
        hub = self.server.hub
        hub.requests.append((self.server.url, self.command, self.path, self.headers))
        if hub.statuses:
            return self.reply(hub.statuses.pop(0), hub.error_headers, b"an error page")
        _, owner, model, route, revision, name = map(urllib.parse.unquote, self.path.split("/", 5))
        commit = hub.refs.get(revision, revision)
        if f"{owner}/{model}" != REPOSITORY or (
            hub.token and route != "storage" and self.headers["Authorization"] != f"Bearer {hub.token}"
        ):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if name in hub.lost:
            return self.reply(404)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name not in hub.commits[commit]:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = hub.commits[commit][name]
        headers = {"X-Repo-Commit": commit, "ETag": f'W/"{etag(name, content)}"'}
        path = f"{commit}/{urllib.parse.quote(name)}"
        if route == "storage":
            return self.send_large(content)
        if route == "resolve-cache":
            return self.reply(200, headers | hub.forged, content)
        if not name.endswith(".safetensors"):
            return self.reply(307, {"Location": f"/{REPOSITORY}/resolve-cache/{path}"}, b"moved")
        headers |= {"X-Linked-Etag": f'"{etag(name, content)}"', "X-Linked-Size": len(content), "ETag": "x"}
        return self.reply(302, headers | {"Location": f"{hub.storage}/{REPOSITORY}/storage/{path}"}, b"moved")

    do_HEAD = do_GET

    def send_large(self, content):
        fault = self.server.hub.faults.pop(0) if self.server.hub.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * (fault != "no ranges")
        rest = content[start:]
        body = {"cut": rest[:400_000], "corrupt": rest[:-1] + b"?", "long": rest + b"?"}.get(fault, rest)
        headers = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if start else {}
        if self.server.hub.meeting:
            self.server.hub.meeting.wait(10)
        if fault == "slow":
            self.reply(200, length=len(content))
            for at in range(0, len(content), 500_000):
                self.wfile.write(content[at : at + 500_000])
                time.sleep(0.11)
            return
        self.reply(
            403 if fault == "refuse" else 206 if start else 200, headers, body, max(len(rest), len(body))
        )


class Hub:
    def __init__(self, program, home):
        self.program, self.home, self.cache = program, home, home / "hub"
        self.commits, self.refs, self.token = {}, {}, None
        self.requests = []
        self.statuses = []  # answers to the next requests
        self.error_headers = {}  # of those answers
        self.lost = []  # files for which a mirror answers a bare 404
        self.meeting = None  # a barrier that transfers of large files wait at
        self.faults = []  # of the next transfers of a large file
        self.forged = {}  # headers of small files
        self.servers = [http.server.ThreadingHTTPServer((f"127.0.0.{i}", 0), Handler) for i in (1, 2)]
        for server in self.servers:
            server.hub, server.url = self, "http://{}:{}".format(*server.server_address)
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
        self.endpoint, self.storage = (server.url for server in self.servers)
        self.commit = self.publish(FILES)

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def publish(self, files, branch="main"):
        commit = self.refs[branch] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = files
        return commit

    def start(self, *arguments, **variables):
        environment = {"HF_HOME": self.home, "HF_ENDPOINT": self.endpoint} | variables
        command = [self.program, *(arguments or ["weights", REPOSITORY])]
        return subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def run(self, status, *arguments, **variables):
        self.requests.clear()
        process = self.start(*arguments, **variables)
        output, self.log = process.communicate(timeout=60)
        assert process.returncode == status, self.log
        return Path(output.strip())

    def get(self, *arguments, **variables):
        return self.run(0, *arguments, **variables)

    def fail(self, *arguments, **variables):
        self.run(1, *arguments, **variables)
        return self.log.splitlines()[-1]

    def ranges(self):
        return [headers["Range"] for host, _, _, headers in self.requests if host == self.storage]

    def write_partial(self, content):
        path = self.cache / CACHED / "blobs" / f"{etag('model.safetensors', WEIGHTS)}.incomplete"
        path.parent.mkdir(parents=True)
        path.write_bytes(content)


@pytest.fixture
def hub(build_dir, tmp_path):
    with contextlib.closing(Hub(build_dir / "tests" / "hub_driver", tmp_path / "cache é")) as mock:
        yield mock


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_levels_fetch_no_more_than_they_need(hub):
    assert contents(hub.get("config", REPOSITORY)).keys() == {"config.json"}
    assert contents(hub.get("text", REPOSITORY)).keys() == FILES.keys() - {"model.safetensors"}
    assert contents(hub.get("weights", REPOSITORY)) == FILES
    done = [int(line.split()[-1].split("/")[0]) for line in hub.log.splitlines()]
    assert len(done) > 1 and done == sorted(set(done)) and done[-1] == len(WEIGHTS)


def test_a_complete_snapshot_needs_no_request(hub):
    folder = hub.get()
    hub.publish(FILES | {"config.json": b"{ }"})
    assert hub.get() == folder and not hub.requests
    assert hub.get("weights", REPOSITORY, hub.commit) == folder and not hub.requests


def test_naming_the_branch_updates_and_reuses_blobs(hub):
    hub.get()
    newer = hub.publish(FILES | {"config.json": b"{ }"})
    assert contents(hub.get("weights", REPOSITORY, "main")) == hub.commits[newer]
    assert not hub.ranges()
    assert hub.get().name == newer


def test_a_failed_update_keeps_the_older_snapshot(hub):
    folder = hub.get()
    hub.publish(FILES | {"model.safetensors": b"newer"})
    hub.faults = ["refuse"]
    assert hub.get("weights", REPOSITORY, "main") == folder
    assert "warning: using the cached files" in hub.log
    assert hub.get() == folder


def test_revisions(hub):
    commit = hub.publish(FILES, "refs/pr/1")
    assert hub.get("config", REPOSITORY, "refs/pr/1").name == commit
    assert (hub.cache / CACHED / "refs/refs/pr/1").read_text() == commit
    assert "no revision 'v9'" in hub.fail("config", REPOSITORY, "v9")
    assert "no revision" in hub.fail("config", REPOSITORY, "f" * 40)


def sharded(shards):
    index = {"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}
    return {"config.json": b"{}", INDEX: json.dumps(index).encode()} | {
        name: name.encode() for name in shards
    }


def test_shards(hub):
    files = sharded(["a.safetensors", "sub folder/b#é.safetensors", "a.safetensors"])
    hub.publish(files)
    assert contents(hub.get()) == files
    assert len(hub.ranges()) == 2
    hub.get()
    assert not hub.requests


@pytest.mark.parametrize("name", ["../../x.safetensors", "/x.safetensors", "a/../../x.safetensors", ""])
def test_an_index_cannot_leave_the_snapshot(hub, name):
    hub.publish(sharded([name]))
    assert "not inside the folder" in hub.fail()
    assert not hub.ranges()


@pytest.mark.parametrize("header", ["X-Repo-Commit", "ETag"])
def test_headers_cannot_leave_the_cache(hub, header):
    hub.forged = {header: "../" * 2 + "a" * 34}
    assert "lacks the Hub's commit, checksum or size" in hub.fail()
    assert not hub.home.exists()


def test_cut_transfers_resume(hub):
    hub.faults = ["cut"] * 6  # more than may fail in a row, but each gets further
    assert contents(hub.get()) == FILES
    assert hub.ranges() == [None] + [f"bytes={i * 400_000}-" for i in range(1, 7)]


@pytest.mark.parametrize(
    ("partial", "faults", "ranges"),
    [
        pytest.param(WEIGHTS[:1000], [], ["bytes=1000-"], id="good start"),
        pytest.param(WEIGHTS[:1000], ["no ranges"], ["bytes=1000-"], id="server starts over"),
        pytest.param(bytes(1000), [], ["bytes=1000-", None], id="bad start"),
        pytest.param(WEIGHTS, [], [], id="whole"),
        pytest.param(WEIGHTS + b"?", [], [None], id="too long"),
    ],
)
def test_what_an_earlier_run_left(hub, partial, faults, ranges):
    hub.write_partial(partial)
    hub.faults = faults
    assert contents(hub.get()) == FILES
    assert hub.ranges() == ranges


def test_corrupt_data_never_reaches_the_cache(hub):
    hub.faults = ["corrupt"] * 2
    message = hub.fail()
    assert "model.safetensors" in message and "checksum" in message
    assert not (hub.cache / CACHED / "blobs" / etag("model.safetensors", WEIGHTS)).exists()
    hub.faults = ["long", "corrupt"]
    assert contents(hub.get()) == FILES


def test_small_files_are_verified_too(hub):
    hub.forged = {"ETag": "0" * 40}
    assert "config.json: the data does not match its checksum" in hub.fail()


def test_passing_errors_are_retried(hub):
    hub.statuses = [503, 429]
    assert contents(hub.get()) == FILES


@pytest.mark.parametrize("header", [{"Retry-After": 1}, {"RateLimit": '"resolvers";r=0;t=1'}])
def test_it_waits_as_long_as_it_is_told(hub, header):
    hub.statuses, hub.error_headers, start = [429], header, time.monotonic()
    assert contents(hub.get()) == FILES
    assert time.monotonic() - start >= 1 and "a wait of 1 s" in hub.log


def test_a_wait_of_a_day_is_an_error(hub):
    hub.statuses, hub.error_headers = [429], {"Retry-After": 86400}
    assert "try again in 86400 s" in hub.fail() and len(hub.requests) == 1


def test_a_403_is_put_down_to_its_cause(hub):
    hub.statuses, hub.error_headers = [403], {"X-Error-Code": "GatedRepo"}
    assert "gated" in hub.fail()
    hub.statuses, hub.error_headers = [403], {"X-Error-Message": "Blocked by policy"}
    assert "Blocked by policy" in hub.fail() and "gated" not in hub.log
    hub.faults = ["refuse"] * 5
    assert f"storage host {hub.storage.removeprefix('http://')}" in hub.fail() and "gated" not in hub.log
    hub.faults = ["refuse"]  # a link that has expired
    assert contents(hub.get()) == FILES


def test_a_bare_404_is_not_remembered(hub):
    files = sharded(["a.safetensors", "b.safetensors"]) | {"generation_config.json": b"{}"}
    commit = hub.publish(files)
    hub.lost = ["generation_config.json", "b.safetensors"]
    assert "b.safetensors" in hub.fail() and not hub.ranges()
    marks = hub.cache / CACHED / ".no_exist" / commit
    assert (marks / "chat_template.json").exists() and not any((marks / name).exists() for name in hub.lost)
    (marks / "a.safetensors").touch()  # a wrong mark cannot hide a file that the index lists
    hub.lost = []
    assert contents(hub.get()) == files


def test_eight_shards_come_at_once_and_resume(hub):
    names = [f"{i}.safetensors" for i in range(8)]
    files = sharded(names) | {name: WEIGHTS[i : i + 600_000] for i, name in enumerate(names)}
    hub.publish(files)
    hub.meeting, hub.faults = threading.Barrier(8), ["cut"] * 8
    assert contents(hub.get()) == files
    assert hub.ranges() == 8 * [None] + 8 * ["bytes=400000-"]
    assert hub.log.splitlines()[-1] == "progress: Downloading 8 files 4800000/4800000"


def test_the_program_shows_a_bar_and_takes_a_folder_and_a_token(hub, build_dir, tmp_path):
    hub.token, hub.faults = "hf_secret", ["slow"]
    reader, terminal = pty.openpty()
    command = [build_dir / "latens", "run", REPOSITORY, "Hi", "--download-dir", tmp_path / "models"]
    config = dict(model_type="llama", num_hidden_layers=1, num_attention_heads=1, max_position_embeddings=16)
    config |= dict(hidden_size=32, intermediate_size=32, vocab_size=32)
    commit = hub.publish(FILES | {"config.json": json.dumps(config).encode()})
    subprocess.run([*command, "--hf-token", hub.token], env={"HF_ENDPOINT": hub.endpoint}, stderr=terminal)
    shown = os.read(reader, 1 << 16).decode()
    for end in reader, terminal:
        os.close(end)
    bars = re.findall(r"\w+[^\[\r]* \[[#-]+\] [\d.]+ .iB/2.38 MiB [\d.]+ .iB/s 0:00:\d\d left", shown)
    assert bars and max(map(len, bars)) <= 80
    assert contents(tmp_path / "models" / CACHED / "snapshots" / commit) == hub.commits[commit]


def test_lasting_errors(hub):
    assert "HF_TOKEN" in hub.fail("config", "owner/other") and len(hub.requests) == 1
    hub.statuses = [404]
    assert "no such repository" in hub.fail()
    hub.publish({"config.json": b"{}", "pytorch_model.bin": b"PK"})
    assert "pickles and GGUF files are not read" in hub.fail()


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_only(hub, source):
    hub.token = "hf_secret"
    if source == "file":
        hub.home.mkdir()
        (hub.home / "token").write_text("hf_secret\r\n")
    assert contents(hub.get(HF_TOKEN="hf_secret" if source == "variable" else "")) == FILES
    sent = {(host, headers["Authorization"]) for host, _, _, headers in hub.requests}
    assert sent == {(hub.endpoint, "Bearer hf_secret"), (hub.storage, None)}


def test_offline(hub):
    assert "HF_HUB_OFFLINE" in hub.fail(HF_HUB_OFFLINE="1") and not hub.requests
    hub.get("text", REPOSITORY)
    assert "model.safetensors is not in the cache" in hub.fail(HF_HUB_OFFLINE="True")
    folder = hub.get(HF_HUB_OFFLINE="0")
    assert hub.get("weights", REPOSITORY, "main", HF_HUB_OFFLINE="1") == folder and not hub.requests


def test_proxy_variable(hub):
    hub.statuses = [403]
    hub.fail(http_proxy=hub.storage)
    assert [request[:3] for request in hub.requests] == [
        (hub.storage, "HEAD", f"{hub.endpoint}/{REPOSITORY}/resolve/main/config.json")
    ]


def test_cache_variables(hub, tmp_path):
    for variables, root in [
        ({"HF_HUB_CACHE": tmp_path / "a"}, "a"),
        ({"HF_HOME": "~/b"}, "b/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": tmp_path / "c"}, "c/huggingface/hub"),
        ({"HF_HOME": ""}, ".cache/huggingface/hub"),
    ]:
        folder = hub.get("config", REPOSITORY, HOME=tmp_path, **variables)
        assert folder == tmp_path / root / CACHED / "snapshots" / hub.commit


def test_huggingface_hub_reads_our_cache(hub):
    folder = hub.get()
    for name in FILES:
        assert huggingface_hub.try_to_load_from_cache(REPOSITORY, name, hub.cache) == str(folder / name)
    lacking = huggingface_hub.try_to_load_from_cache(REPOSITORY, "generation_config.json", hub.cache)
    assert lacking is huggingface_hub._CACHED_NO_EXIST
    report = huggingface_hub.scan_cache_dir(hub.cache)
    assert not report.warnings and report.size_on_disk == sum(map(len, FILES.values()))


def test_we_read_the_cache_of_huggingface_hub(hub):
    for name in FILES.keys() - {"chat_template.jinja"}:
        path = huggingface_hub.hf_hub_download(
            REPOSITORY, name, cache_dir=hub.cache, endpoint=hub.endpoint, token=False
        )
    assert hub.get(HF_HUB_OFFLINE="1") == Path(path).parent
    hub.statuses = [503]  # it is not known whether optional files exist, and the Hub is down
    assert hub.get() == Path(path).parent and len(hub.requests) == 1 and "warning" in hub.log
    assert contents(hub.get()) == FILES and not hub.ranges()


def test_waiting_for_another_download(hub):
    blob = etag("model.safetensors", WEIGHTS)
    hub.get("text", REPOSITORY)
    with filelock.FileLock(hub.cache / ".locks" / CACHED / f"{blob}.lock"):
        process = hub.start()
        assert "waiting for another process" in process.stderr.readline()
        (hub.cache / CACHED / "blobs" / blob).write_bytes(WEIGHTS)
    assert contents(Path(process.communicate(timeout=60)[0].strip())) == FILES
    assert not hub.ranges()


def test_arguments_that_need_no_request(hub, tmp_path):
    assert hub.get("weights", tmp_path) == tmp_path
    for name, message in [("model.gguf", "is a GGUF file"), ("config.json", "give the checkpoint's folder")]:
        (tmp_path / name).touch()
        assert message in hub.fail("weights", tmp_path / name) and not hub.requests
    for model in ["./missing", "/missing/model", "a/b/c", "owner/..", "a--b/c", "a b", ""]:
        assert "neither a folder nor" in hub.fail("weights", model) and not hub.requests
    assert "--revision" in hub.fail("weights", REPOSITORY, "../x") and not hub.requests
