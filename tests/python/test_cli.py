"""The command line. UPDATE_DOCS=1 makes test_the_manual_lists_every_option rewrite docs/reference/cli.md."""

import json
import os
import pty
import re
import select
import socket
import subprocess
import termios
from pathlib import Path

import numpy as np
import pytest
import toy_model
from serving import PATIENCE, environment

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "reference" / "cli.md"


@pytest.fixture(scope="module")
def latens(build_dir):
    def run(*arguments, status=0, stdin=b""):
        command = [build_dir / "latens", *map(str, arguments)]
        env = environment(HF_HUB_OFFLINE="1")
        done = subprocess.run(
            command, input=stdin, capture_output=True, timeout=PATIENCE, env=env, check=False
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture(scope="module")
def commands(latens):
    return re.findall(r"^  (\w+(?: \w+)?)  ", latens("--help").stdout, re.MULTILINE)


@pytest.fixture
def plan(latens, toy_checkpoint, tmp_path):
    def run(*flags):
        latens("plan", toy_checkpoint, "--device-memory", 2, "--output-json", tmp_path / "plan.json", *flags)
        return json.loads((tmp_path / "plan.json").read_text())

    return run


def test_help_and_version_work_everywhere(latens, commands):
    version = latens("--version").stdout
    assert re.fullmatch(r"latens \d+\.\d+\.\d+\n", version)
    assert {"serve", "run", "plan", "bench latency"} <= set(commands)
    assert "bench latency" in latens("bench", "--help").stdout
    for command in commands:
        assert latens(*command.split(), "--wrong", "--help").stdout.startswith(f"Usage: latens {command}")
        assert latens(*command.split(), "--version").stdout == version


def test_the_manual_lists_every_option(latens, commands):
    def tables(command):
        return latens(*command.split(), "--help=markdown").stdout.strip().split("\n\n")

    def names(command):
        flags = ", ".join(f"`{flag}`" for flag in re.findall(r"^\| `(--[\w-]+)", tables(command)[0], re.M))
        return f"- `{command}`: {flags}"

    brief = [
        f"bench {name}"
        for name in ("attention", "collectives", "indexer", "kda", "replay", "scheduler", "store")
    ]
    sections = [
        f"### latens {command}\n\n{tables(command)[0]}" for command in commands if command not in brief
    ]
    sections += ["### Other benchmarks", "`--help` explains their flags.", "\n".join(map(names, brief))]
    sections += ["### Engine options", *tables("serve")[1:]]
    prose, marker, _ = MANUAL.read_text().partition("UPDATE_DOCS=1. -->\n\n")
    expected = prose + marker + "\n\n".join(sections) + "\n"
    if os.environ.get("UPDATE_DOCS"):
        MANUAL.write_text(expected)
    assert MANUAL.read_text() == expected, "run this test with UPDATE_DOCS=1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "command is missing"),
        ("srve m", "did you mean `latens serve`"),
        ("serve", "MODEL is missing"),
        ("serve m n", "unexpected argument 'n'"),
        ("bench latency", "--model MODEL is missing"),
        ("serve m --max-model-length 5", "did you mean --max-model-len"),
        ("serve m --prot 5", "did you mean --port"),
        ("serve m --zzzzzzzz", "see `latens serve --help`"),
        ("serve m --no-port", "unknown option --no-port"),
        ("serve m --port", "--port needs a value"),
        ("serve m --port --host x", "--port needs a value"),
        ("serve m --port 65536", "--port takes an integer from 0 to 65535"),
        ("serve m --port 80x", "--port takes an integer"),
        ("serve m --api-key=", "API key is empty"),
        ("serve m --allowed-origins *", "--allowed-origins takes JSON"),
        ("serve m --port 0 --chat-template /no/such.jinja", "/no/such.jinja"),
        ("serve /no/such/folder --port 0", "/no/such/folder"),
        ("run m --temperature nan", "--temperature takes a number"),
        ("run m --raw", "--raw needs a PROMPT"),
        ("plan m --device tpu", "--device takes auto|cpu|cuda"),
        ("plan m --dtype float16", "--dtype takes"),
        ("plan m --threads 0", "--threads takes"),
        ("plan m --seed -2", "--seed takes"),
        ("plan m --block-size 48", "power of two"),
        ("plan m --max-model-len 1.5", "--max-model-len takes"),
        ("plan m --max-model-len 99999999999", "--max-model-len takes"),
        ("plan m --gpu-memory-utilization 1.1", "--gpu-memory-utilization takes"),
        ("plan m --kv-cache-memory-bytes 1X", "--kv-cache-memory-bytes takes"),
        ("plan m --hf-overrides [1]", "--hf-overrides takes a JSON object"),
        ("plan m --hf-overrides {", "--hf-overrides: "),
        ("plan m --attention-backend FLASHY", "--attention-backend takes"),
        ("plan m --enforce-eager=maybe", "true or false"),
        ("plan m -dcp 2", "must divide --tensor-parallel-size 1"),
        ("plan m --speculative-config {}", "must be mtp, eagle3, dspark, draft_model or ngram"),
        ("serve m --tool-call-parser kimi", "no tool-call-parser 'kimi'; use deepseek_v3, "),
        ("serve m --reasoning-parser r1", "no reasoning-parser 'r1'; use deepseek_r1, "),
        ("bench latency --model m --depth 5 --no-enable-prefix-caching", "--depth needs the prefix cache"),
        ("bench latency --model m --shared-prefix", "--shared-prefix needs a --depth"),
    ],
)
def test_a_failure_is_one_line(latens, arguments, message):
    done = latens(*arguments.split(), status=1)
    (line,) = done.stderr.splitlines()
    assert line.startswith("latens: error: ") and message in line and not done.stdout


def test_a_port_in_use_is_reported_before_the_model_loads(latens):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            f"port {port} on 127.0.0.1 is already in use"
            in latens("serve", "/no/such", "--port", port, status=1).stderr
        )


def test_spellings_of_a_flag(plan):
    for flags, length in [
        (["--max-model-len", "300"], 300),
        (["--max_model_len=301", "-tp=1", "-dcp", "1", "--no-enable_prefix_caching"], 301),
        (["--max-model-len", "1.5k"], 1500),
        (["--max-model-len", "2K"], 2048),
        (["--max-model-len", "5", "--max-model-len", "-1"], toy_model.MAX_LENGTH),
    ]:
        assert plan(*flags)["max_model_len"] == length


def test_plan(plan):
    made = plan("--kv-cache-memory-bytes", "64M")
    assert made["device_bytes"] == 2 << 30
    assert made["token_bytes"] == 2 * toy_model.WIDTH * 2  # K and V of one layer in bfloat16
    assert 0.99 * (64 << 20) < made["cache_tokens"] * made["token_bytes"] <= made["cache_bytes"] <= 64 << 20
    assert made["weight_bytes"] >= 2 * sum(w.size for w in toy_model.make_weights().values())


def test_an_unwritable_result_is_an_error(latens, toy_checkpoint):
    assert (
        "cannot write /no/such"
        in latens("plan", toy_checkpoint, "--output-json", "/no/such", status=1).stderr
    )


def test_run_says_what_the_server_says(latens, toy_checkpoint, serve_toy):
    def run(*arguments, **more):
        sampling = ["--temperature", 0, "--max-tokens", 12]
        return latens("run", toy_checkpoint, *toy_model.FLAGS, *sampling, *arguments, **more).stdout

    messages = [{"role": "system", "content": "Be brief."}]
    with serve_toy() as server:
        continued = server.complete("--dog", max_tokens=12)["choices"][0]["text"]
        for text in ('say "你好"', "again"):
            messages.append({"role": "user", "content": text})
            reply = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=12)
            messages.append(reply["choices"][0]["message"])
    first, second = (message["content"] + "\n" for message in messages[2::2])
    assert run("--system-prompt", "Be brief.", 'say "你好"') == first
    assert run("--system-prompt", "Be brief.", stdin='say "你好"\r\n\nagain'.encode()) == first + second
    assert run("--raw", "--", "--dog") == continued + "\n"
    assert run("dog", "--chat-template", "{{ bos_token }}--{{ messages[0].content }}") == continued + "\n"


@pytest.mark.parametrize(
    ("keys", "messages"),
    [
        (["cat\x7f\x7f\x7fog 你好\x01d\r", "\x1b[A again\r"], ["dog 你好", "dog 你好 again"]),
        (["one\r\ttwo\r\rthree\r"], ["one\n\ttwo\n\nthree"]),
        (["a \x1b[200~b\r", "c\r\x1b[201~d\r"], ["a b\nc\nd"]),
    ],
    ids=["editing and history", "a paste", "a slow paste in brackets"],
)
def test_run_on_a_terminal(build_dir, toy_checkpoint, serve_toy, keys, messages):
    ours, theirs = pty.openpty()
    command = [
        build_dir / "latens",
        "run",
        toy_checkpoint,
        *toy_model.FLAGS,
        "--temperature=0",
        "--max-tokens=9",
    ]
    streams = dict(stdin=theirs, stderr=theirs, stdout=subprocess.PIPE)
    with subprocess.Popen(command, env=environment(TERM="xterm"), **streams) as process:
        for typed, awaited in zip([*keys, "\x04"], ["", *keys], strict=True):
            shown, echo = b"", b"b" if awaited.endswith("~b\r") else b"\x1b[?2004h> "
            while echo not in shown or termios.tcgetattr(ours)[3] & termios.ICANON:
                assert process.poll() is None, shown
                shown += os.read(ours, 4096) if select.select([ours], [], [], 0.01)[0] else b""
            os.write(ours, typed.encode())
        printed = process.communicate(timeout=PATIENCE)[0].decode()
    os.close(ours)
    os.close(theirs)
    history = []
    with serve_toy() as server:
        for text in messages:
            history.append({"role": "user", "content": text})
            reply = server.post("/v1/chat/completions", messages=history, temperature=0, max_tokens=9)
            history.append(reply["choices"][0]["message"])
    assert printed == "".join(message["content"] + "\n" for message in history[1::2])


def test_a_profile_shows_that_short_contexts_skip_the_indexer(latens, tmp_path):
    latent = {
        "kv_lora_rank": 64,
        "q_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 32,
        "v_head_dim": 32,
    }
    experts = {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "n_group": 1,
        "topk_group": 1,
    }
    indexer = {"index_topk": 16, "index_n_heads": 2, "index_head_dim": 64}
    family = {
        "model_type": "deepseek_v32",
        "architectures": ["DeepseekV32ForCausalLM"],
        "num_hidden_layers": 2,
    }
    config = toy_model.CONFIG | latent | experts | indexer | family | {"first_k_dense_replace": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = ["--model", tmp_path, "--load-format", "dummy", "--max-model-len", 512, *toy_model.FLAGS]
    shape = [
        "--input-len",
        12,
        "--output-len",
        9,
        "--batch-size",
        1,
        "--num-iters",
        2,
        "--num-iters-warmup",
        1,
    ]
    prefill, decode = latens("bench", "latency", *model, *shape, "--profile").stdout.split("A decode step")
    assert "A prefill step, the mean of 2." in prefill and "index_scores" not in prefill
    assert decode.startswith(", the mean of 16.")
    rows = {line[:40].strip(): line[40:].split() for line in decode.splitlines()[2:]}
    calls = {name: float(row[0]) for name, row in rows.items()}
    assert calls["attend_paged"] == calls["attend_sparse"] == calls["index_scores"] == 1  # lengths 13 to 20
    assert calls["route"] == calls["feed_forward routed 32"] == 1 and calls["absorb"] == 2
    assert sum(float(row[2]) for row in rows.values()) == pytest.approx(2 * float(rows["All"][2]), abs=2)


@pytest.mark.parametrize(("batch", "depth"), [(1, 0), (3, 100)])
def test_bench_latency(latens, tmp_path, batch, depth):
    experts = {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_shared_experts": 1,
        "moe_intermediate_size": 32,
    }
    latent = {
        "kv_lora_rank": 64,
        "q_lora_rank": None,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 32,
        "v_head_dim": 32,
    }
    family = {"model_type": "deepseek_v2", "architectures": ["DeepseekV2ForCausalLM"], "num_hidden_layers": 2}
    config = toy_model.CONFIG | experts | latent | family | {"first_k_dense_replace": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = ["--model", tmp_path, "--load-format", "dummy", "--max-model-len", 512, *toy_model.FLAGS]
    shape = ["--input-len", 5, "--output-len", 100, "--batch-size", batch, "--depth", depth]
    rounds = ["--num-iters", 4, "--num-iters-warmup", 1, "--output-json", tmp_path / "out.json"]
    assert "Avg latency" in latens("bench", "latency", *model, *shape, *rounds).stdout

    result = json.loads((tmp_path / "out.json").read_text())
    latencies = result["latencies"]
    percentiles = {str(p): np.percentile(latencies, p) for p in (10, 25, 50, 75, 90, 99)}
    assert len(latencies) == 4 and result["avg_latency"] == pytest.approx(np.mean(latencies))
    assert result["percentiles"] == pytest.approx(percentiles)
    assert result["tokens_per_second"] == pytest.approx(batch * 100 / result["avg_latency"])
    assert result["decode_tokens_per_second"] == pytest.approx(batch / result["decode_step_seconds"])
    assert 2 * 2 <= result["decode_step_experts"] <= 2 * 2 * batch
    assert result["decode_step_bytes"] > batch * (depth + 50) * 2 * (64 + 32) * 4  # the rows alone
