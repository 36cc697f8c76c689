"""The real Claude Code and Codex programs, set up as docs/guide/agents.md says, against a scripted model.
`make test-agents` installs them, and runs this in a network namespace that has only loopback."""

import importlib.util
import json
import re
import socket
import struct
import subprocess
import sys
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mcp_clock
import pytest
import toy_model
from reply_cases import find_template, generated_text, turn
from serving import PATIENCE, Server
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

FORMATS = ["glm-4.7", "kimi-k2-thinking", "kimi-k2", "deepseek-v3.2"]
NOTE = "Barley, oats and rye."


def program(package, path):
    spec = importlib.util.find_spec(package)
    if not spec or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("run by `make test-agents`")
    return Path(spec.origin).parent / path


def png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, pixels = struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, 0), zlib.compress(bytes(8 * 9))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "note.txt").write_text(NOTE)
    (folder / "picture.png").write_bytes(png())
    return folder


def english_tokenizer():
    """The agents' prompts would have three times as many of the toy's tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|begin|>", "<|end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=6000, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train([str(page) for page in sorted(Path(__file__).parents[2].glob("docs/**/*.md"))], trainer)
    return tokenizer


class Prompter(BaseHTTPRequestHandler):
    """Passes requests on to Latens, adding only the `logit_bias` that selects the model's next script."""

    def do_POST(self):
        state = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_turn = bool(body.get("tools")) and "count_tokens" not in self.path
        bias = state.biases[min(len(state.turns), len(state.biases) - 1) if is_turn else -1]
        reply = state.latens.http.post(self.path, json=body | {"logit_bias": bias})
        state.statuses.append((reply.status_code, reply.text[:300]))
        if is_turn:
            state.turns.append((json.dumps(body), state.latens.log().splitlines()[-1]))
        self.send_response(reply.status_code)
        self.send_header("Content-Type", reply.headers["Content-Type"])
        self.end_headers()
        self.wfile.write(reply.content)

    def log_message(self, *_):
        pass


@contextmanager
def scripted_model(request, name, replies):
    template, folder = find_template(request, name), request.getfixturevalue("tmp_path") / "model"
    request.getfixturevalue("monkeypatch").setattr(toy_model, "make_tokenizer", english_tokenizer)
    turns = [turn(f"Step {i}." if template.reasons else "", *reply) for i, reply in enumerate(replies)]
    scripts = [[generated_text(template, message)] for message in turns]
    biases = toy_model.write_scripted_checkpoint(folder, template.source, scripts)
    flags = ["--served-model-name", "scripted", "--default-chat-template-kwargs", '{"enable_thinking": true}']
    with (
        Server(request.getfixturevalue("build_dir"), folder, *toy_model.FLAGS, *flags) as latens,
        ThreadingHTTPServer(("127.0.0.1", 0), Prompter) as proxy,
    ):
        vars(proxy).update(latens=latens, biases=biases, turns=[], statuses=[])
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy, f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def run(command, project, environment):
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(project.parent), **environment}
    done = subprocess.run(
        command, cwd=project, env=environment, input="", capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_conversation(proxy, replies):
    assert {status for status, _ in proxy.statuses} == {200}, proxy.statuses
    assert len(proxy.turns) == len(replies)
    history = proxy.turns[-1][0]
    assert NOTE in history and mcp_clock.TIME in history and "iVBORw0KGgo" in history  # a PNG, in base64
    assert history.count("No such tool") == history.count("unsupported call") == 0
    counts = [re.search(r"prompt=(\d+) cached=(\d+)", line).groups() for _, line in proxy.turns]
    shares = [int(cached) / int(before) for (before, _), (_, cached) in zip(counts, counts[1:], strict=False)]
    print(f"prompts of {counts[0][0]} to {counts[-1][0]} tokens; the least hit is {min(shares):.1%}")
    assert min(shares) >= 0.95, "\n".join(line for _, line in proxy.turns)


@pytest.mark.parametrize("name", FORMATS)
def test_claude_code(request, project, name):
    claude = program("claude_agent_sdk", "_bundled/claude")
    replies = [
        ("I look.", ("Read", {"file_path": f"{project}/note.txt"}), ("Bash", {"command": "ls"})),
        ("A picture.", ("Read", {"file_path": f"{project}/picture.png"})),
        ("A clock.", ("ToolSearch", {"query": "select:mcp__clock__now"})),
        ("The time.", ("mcp__clock__now", {"zone": "UTC"})),
        ("I have seen it all.",),
        ("I look again.", ("Bash", {"command": "wc note.txt"})),
        ("The plan is to write.",),
        ("I write.", ("Write", {"file_path": f"{project}/out.txt", "content": "one\ntwo\n"})),
        ("It is written.",),
    ]
    clock = {"mcpServers": {"clock": {"command": sys.executable, "args": [mcp_clock.__file__]}}}
    with scripted_model(request, name, replies) as (proxy, url):
        environment = {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": "none",
            "ANTHROPIC_MODEL": "scripted",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": "scripted",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "200000",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        for flags, words, answer in (
            ([], "Look around.", replies[4]),
            (["--continue", "--permission-mode", "plan"], "Make a plan.", replies[6]),
            (["--continue", "--permission-mode", "acceptEdits"], "Do it.", replies[8]),
        ):
            command = [claude, "--mcp-config", json.dumps(clock), "--allowedTools", "mcp__clock__now", *flags]
            assert run([*command, "--print", words], project, environment).strip() == answer[0]
        check_conversation(proxy, replies)
    assert (project / "out.txt").read_text() == "one\ntwo\n"


CODEX_CONFIG = """
model = "scripted"
model_provider = "latens"
model_context_window = 200000

[model_providers.latens]
name = "Latens"
base_url = "{url}/v1"

[analytics]
enabled = false

[mcp_servers.clock]
command = "{python}"
args = ["{clock}"]
"""


@pytest.mark.parametrize("name", FORMATS)
def test_codex(request, project, name):
    codex = program("codex_cli_bin", "bin/codex")
    replies = [
        ("I look.", ("exec_command", {"cmd": "cat note.txt"}), ("exec_command", {"cmd": "ls"})),
        ("A picture.", ("view_image", {"path": f"{project}/picture.png"})),
        ("The time.", ("mcp__clock__now", {"zone": "UTC"})),
        ("I have seen it all.",),
        ("I write.", ("exec_command", {"cmd": "echo one > out.txt"})),
        ("It is written.",),
    ]
    with scripted_model(request, name, replies) as (proxy, url):
        (project.parent / ".codex").mkdir()
        config = CODEX_CONFIG.format(url=url, python=sys.executable, clock=mcp_clock.__file__)
        (project.parent / ".codex" / "config.toml").write_text(config)
        for arguments, answer in (
            (["Look around."], replies[3]),
            (["--sandbox", "workspace-write", "resume", "--last", "Write it down."], replies[5]),
        ):
            command = [codex, "exec", "--skip-git-repo-check", *arguments]
            assert run(command, project, {}).strip() == answer[0]
        check_conversation(proxy, replies)
    assert (project / "out.txt").read_text() == "one\n"
