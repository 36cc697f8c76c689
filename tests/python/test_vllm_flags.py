"""vLLM's ways to spell a command line, and its flags that Latens does not implement."""

import json
import shlex
import shutil
import subprocess

import pytest
import toy_model
from serving import PATIENCE, Server, environment


@pytest.fixture
def plan(build_dir, toy_checkpoint, tmp_path):
    """Runs `latens plan`, and gives the plan, or None if it failed, and the lines of the log."""

    def run(flags, model=(toy_checkpoint,), **variables):
        result = tmp_path / "plan.json"
        command = [build_dir / "latens", "plan", *model, "--device-memory=2", f"--output-json={result}"]
        env = environment(HF_HUB_OFFLINE="1", **variables)
        done = subprocess.run(
            [*command, *shlex.split(flags)],
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            env=env,
            check=False,
        )
        assert done.returncode in (0, 1)
        return None if done.returncode else json.loads(result.read_text()), done.stderr.splitlines()

    return run


def test_one_line_lists_all_that_is_without_effect(plan):
    flags = """--trust-remote-code --moe-backend=x --load-format fastsafetensors -O3 --no-async-scheduling
        --attention-backend ROCM_AITER_MLA --cudagraph-capture-sizes 1 2 4 -cc.mode 3
        --nnodes 1 --no-enable-lora --attention_config.use_fp4_indexer_cache True
        --limit-mm-per-prompt '{"image": 0}' --tokenizer-mode hy_v4"""
    made, (line,) = plan(flags, VLLM_USE_DEEP_GEMM="0", VLLM_API_KEY="secret")
    assert made == plan("")[0]
    assert line.removeprefix("latens: no effect in Latens: ").split(", ") == [
        *("--trust-remote-code", "--moe-backend", "--load-format fastsafetensors", "--optimization-level"),
        *("--async-scheduling", "--attention-backend ROCM_AITER_MLA", "--cudagraph-capture-sizes"),
        *("--compilation-config", "--nnodes", "--enable-lora", "--attention-config", "--limit-mm-per-prompt"),
        *("--tokenizer-mode", "VLLM_USE_DEEP_GEMM"),
    ]


def test_a_value_of_vllms_gives_way_to_the_default(plan):
    flag = "--attention-backend flashinfer"
    assert plan(flag) == (plan("")[0], [f"latens: no effect in Latens: {flag}"])


def test_one_error_lists_all_that_is_refused(plan):
    flags = """--enable-lora --lora-modules a=b c=d --trust-remote-code --ssl-keyfile secret.pem --nnodes 2
        --logprobs-mode processed_logits --structured-outputs-config.disable_any_whitespace true"""
    made, (line,) = plan(flags, VLLM_USE_MODELSCOPE="1")
    assert made is None and line.startswith(
        "latens: error: cannot honour --enable-lora, --lora-modules (LoRA"
    )
    for name in ("--ssl-keyfile", "--nnodes", "--logprobs-mode", "--structured-outputs-config", "MODELSCOPE"):
        assert f"{name} (" in line
    assert "trust-remote-code" not in line and "secret" not in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-parallel-downloads 4", "unknown option --max-parallel-downloads; see"),
        ("--tensor-parallel 2", "did you mean --tensor-parallel-size?"),
        ("--lora", "unknown option --lora; see"),
        ("--enforce-eager.x 1", "--enforce-eager is not JSON"),
        ("--hf-overrides 5 --hf-overrides.a 1", "must be a JSON object"),
        ("--compilation-config '{\"mode\": 3'", "not valid JSON"),
        ("--moe-backend", "--moe-backend needs a value"),
        ("--config /no/such.yaml", "/no/such.yaml"),
    ],
)
def test_mistakes(plan, flags, message):
    made, (line,) = plan(flags)
    assert made is None and message in line


@pytest.mark.parametrize(
    "flags",
    [
        "--speculative-config.method ngram --speculative_config.num_speculative_tokens=3",
        '-sc \'{"method": "ngram", "num_speculative_tokens": 1}\' -sc.num_speculative_tokens 3',
        "--spec-method ngram --spec-tokens 3",
    ],
)
def test_keys_of_a_json_flag(plan, flags):
    whole = plan('-sc \'{"method": "ngram", "num_speculative_tokens": 3}\'')[0]
    assert plan(flags)[0] == whole != plan("")[0]


CONFIG = """# A comment
model: {model}
max_model_len: 300
max-num-seqs: 7
no-enable-prefix-caching: yes
trust-remote-code: true
revision:
speculative-config:
  method: ngram
  num_speculative_tokens: 1
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_as_editors_save_it(plan, toy_checkpoint, tmp_path, encoding, newline):
    file = tmp_path / "serve.yaml"
    file.write_text(CONFIG.format(model=toy_checkpoint), encoding=encoding, newline=newline)
    same = (
        "--max-model-len 300 --max-num-seqs 5 --no-enable-prefix-caching --spec-method ngram --spec-tokens 3"
    )
    made = plan(f"--max-num-seqs 5 --config {file} -sc.num_speculative_tokens 3", model=())[0]
    assert made == plan(f"--model {toy_checkpoint} {same}", model=())[0] and made["max_model_len"] == 300


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"max-model-lenn: 5", "did you mean --max-model-len"),
        (b"seed: 1\n\tport: 2", "line 2, column 1"),
        (b"- seed", "`flag: value`"),
        (b"revision: caf\xe9 x", "save it as UTF-8"),
        (b"hf-overrides: &a {b: *a}", "levels"),
        (b"seed: 1\n---\nseed: 2", "more than one document"),
    ],
)
def test_a_wrong_config_file_is_named(plan, tmp_path, text, message):
    (tmp_path / "c.yaml").write_bytes(text)
    made, (line,) = plan(f"--config {tmp_path / 'c.yaml'}")
    assert made is None and "c.yaml" in line and message in line


def test_the_command_line_replaces_a_files_keys(serve_toy, tmp_path):
    (tmp_path / "c.yaml").write_text("served-model-name: [a, b]\n")
    with serve_toy("--config", tmp_path / "c.yaml", "--served-model-name", "c", "d") as server:
        assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == ["c", "d"]


def test_defaults_for_sampling(serve_toy, tmp_path):
    def text(server, **fields):
        reply = server.post("/v1/completions", prompt="dog", seed=1, ignore_eos=True, **fields)
        return reply["choices"][0]["text"]

    with serve_toy("--generation-config=vllm") as server:
        neutral = dict(temperature=1, top_p=1, top_k=0, min_p=0, repetition_penalty=1)
        assert text(server) == text(server, **neutral)
        expected = text(server, top_k=3, frequency_penalty=2, max_tokens=12)
        assert expected != text(server, max_tokens=12)
    (tmp_path / "generation_config.json").write_text('{"top_k": 3, "frequency_penalty": -2}')
    overrides = '{"frequency_penalty": 2, "max_new_tokens": 12}'
    flags = ["--generation-config", tmp_path, "--override-generation-config", overrides, "--max-logprobs=2"]
    with serve_toy(*flags) as server:
        assert text(server, max_tokens=50, logprobs=2) == expected
        assert "at most 2" in server.http.post("/v1/completions", json={"prompt": "a", "logprobs": 3}).text


def test_a_tokenizer_from_elsewhere(build_dir, toy_checkpoint, serve_toy, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(toy_checkpoint / name, tmp_path)
    chat = dict(messages=[{"role": "user", "content": "dog"}], temperature=0, max_tokens=9, ignore_eos=True)
    with (
        serve_toy() as whole,
        Server(build_dir, tmp_path, *toy_model.FLAGS, "--tokenizer", toy_checkpoint) as apart,
    ):
        first, second = (server.post("/v1/chat/completions", **chat)["choices"] for server in (whole, apart))
    assert first == second
    with serve_toy("--skip-tokenizer-init") as server:
        assert server.complete([5, 6], max_tokens=3)["choices"][0]["text"] == ""
