"""Configs and checkpoints that are refused, those that are accepted, and what their plans say."""

import json
import shutil
import subprocess

import pytest
from oracle_models import MODELS
from parity import check, check_together, load_cases


def latens(build_dir, *arguments):
    return subprocess.run([build_dir / "latens", *map(str, arguments)], capture_output=True, text=True)


def assert_refused(result, *words):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert all(word in line for word in words), line


def plan(build_dir, folder, config, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    return latens(build_dir, "plan", folder, "--output-json", folder / "plan.json", *flags)


@pytest.mark.parametrize(
    "name, change, words",
    [
        ("llama", {"model_type": "mamba"}, ["mamba", "deepseek_v3"]),
        ("llama", {"model_type": None}, ["model_type"]),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, ["SequenceClassification"]),
        ("llama", {"model_type": "k3_dspark", "architectures": None}, ['"method": "dspark"']),
        ("qwen3", {"architectures": ["Qwen3DSparkModel"]}, ['"method": "dspark"']),
        ("qwen3", {"model_type": None, "architectures": ["DSparkDraftModel"]}, ['"method": "dspark"']),
        ("llama", {"hidden_size": None}, ["hidden_size"]),
        ("llama", {"hidden_size": "256"}, ["hidden_size"]),
        ("llama", {"num_hidden_layers": 0}, ["num_hidden_layers"]),
        ("llama", {"hidden_act": "gelu"}, ["gelu"]),
        ("llama", {"mlp_bias": True}, ["mlp_bias"]),
        ("llama", {"num_key_value_heads": 3}, ["num_key_value_heads"]),
        ("llama", {"rope_scaling": {"rope_type": "dynamic"}}, ["dynamic"]),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, ["short_factor"]),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, ["factor"]),
        ("llama", {"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ("llama", {"use_sliding_window": True}, ["use_sliding_window"]),
        ("qwen2-windows", {"sliding_window": 0}, ["sliding_window"]),
        ("qwen3-windows", {"sliding_window": None}, ["sliding_attention", "sliding_window"]),
        ("qwen3-windows", {"layer_types": 4 * ["chunked_attention"]}, ["chunked_attention"]),
        ("qwen3", {"layer_types": 3 * ["sliding_attention"]}, ["sliding_attention", "use_sliding_window"]),
        ("glm_moe_dsa", {"indexer_types": 4 * ["shared"]}, ["indexer_types"]),
        ("hy_v4", {"gating_type": "headwise"}, ["headwise"]),
        ("deepseek_v3", {"scoring_func": "tanh"}, ["tanh"]),
        ("deepseek_v3", {"topk_method": "hashed"}, ["hashed"]),
        ("deepseek_v3", {"n_group": 3}, ["n_group"]),
        ("deepseek_v3", {"num_experts_per_tok": 9}, ["9 experts"]),
        ("llama", {"hidden_act": "situ"}, ["situ"]),
        ("kimi_k3", {"latent_moe_use_norm": False}, ["latent_moe_use_norm"]),
        ("kimi_k3", {"attn_res_block_size": 0}, ["attn_res_block_size"]),
        ("kimi_k3", {"activation_situ_beta": -1}, ["activation_situ_beta"]),
        ("kimi_k3", {"model_type": "kimi_k3"}, ["text_config"]),
        ("kimi_k3", {"model_type": "kimi_k3", "text_config": {"model_type": "llama"}}, ["llama"]),
        ("kimi_k25", {"model_type": "kimi_k25", "text_config": {}}, ["num_hidden_layers", "set it there"]),
        ("kimi_linear", {"mla_use_nope": False}, ["mla_use_nope"]),
        ("kimi_linear", {"num_hidden_layers": 5}, ["layer 5"]),
    ],
)
def test_a_config_is_refused_by_name(build_dir, tmp_path, name, change, words):
    assert_refused(plan(build_dir, tmp_path, MODELS[name]["config"] | change), "config.json", *words)


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--max-model-len", 10**6], ["--max-model-len", "8192"]),
        (["--max-model-len", 4096, "--kv-cache-memory-bytes", 10**5], ["--kv-cache-memory-bytes", "4096"]),
        (["--device-memory", 2, "--kv-cache-memory-bytes", 2**32], ["--kv-cache-memory-bytes"]),
        (["--device-memory", 1], ["does not fit"]),
        (["--kv-cache-dtype", "fp8_ds_mla"], ["fp8_ds_mla", "latent of 512"]),
    ],
)
def test_a_plan_that_cannot_work_is_refused(build_dir, tmp_path, flags, words):
    assert_refused(plan(build_dir, tmp_path, MODELS["llama"]["config"], *flags), *words)


@pytest.mark.parametrize(
    "name, parameters, latent_layers",
    [
        ("DeepSeek-V2-Lite", 15.7e9, 27),
        ("GLM-4.7-Flash", 29.9e9, 47),  # without its draft layer
        ("Kimi-Linear-48B-A3B-Instruct", 49.1e9, 7),
    ],
)
def test_plans_of_published_configs(build_dir, data_dir, tmp_path, name, parameters, latent_layers):
    config = json.loads((data_dir / "configs" / f"{name}.json").read_text())
    assert plan(build_dir, tmp_path, config, "--device-memory", 140).returncode == 0
    result = json.loads((tmp_path / "plan.json").read_text())
    assert result["weight_bytes"] == pytest.approx(2 * parameters, rel=0.005)
    assert result["cache_bytes"] == result["cache_tokens"] * latent_layers * 576 * 2
    assert name != "DeepSeek-V2-Lite" or result["workspace_bytes"] < 2**30


@pytest.mark.parametrize("ranks, memory", [(8, 268), (16, 140)])
def test_the_plan_of_kimi_k3(build_dir, data_dir, tmp_path, ranks, memory):
    """Its published index gives 1,560,860,324,864 bytes, with the vision tower."""
    config, published = json.loads((data_dir / "configs" / "Kimi-K3.json").read_text()), 1454 * 2**30
    flags = ["-tp", ranks, "-dcp", ranks, "--kv-cache-dtype", "fp8", "--device-memory"]
    assert plan(build_dir, tmp_path, config, *flags, memory).returncode == 0
    result = json.loads((tmp_path / "plan.json").read_text())
    assert result["model_weight_bytes"] == pytest.approx(published, rel=0.001)
    assert result["weight_bytes"] * ranks == pytest.approx(published, rel=0.02)
    assert result["cache_bytes"] * ranks == result["cache_tokens"] * 24 * 584
    assert result["state_bytes"] * ranks == 69 * 96 * 128 * (128 + 3 * 3) * 4
    assert result["max_model_len"] == 2**20
    assert_refused(plan(build_dir, tmp_path, config, *flags, 80), "does not fit", f"one of {ranks} ranks")


@pytest.mark.parametrize(
    "change, words",
    [
        ({"num_hidden_layers": 4}, ["model.layers.3.input_layernorm.weight"]),
        ({"intermediate_size": 500}, ["model.safetensors", "model.layers.0.mlp.gate_proj.weight", "500"]),
        ({"kv_lora_rank": 256}, ["model.safetensors", "kv_a_proj_with_mqa"]),
        ({"n_shared_experts": 0}, ["model.layers.1.mlp.shared_experts", "no use for"]),
        ({"num_hiden_layers": 2}, ["--hf-overrides", "'num_hiden_layers'"]),
        ({"index_topk": 32}, ["--hf-overrides", "'index_topk'"]),
        ({"rope_scaling": {"type": "yarn", "factr": 2}}, ["--hf-overrides", "'factr'"]),
    ],
)
def test_a_checkpoint_that_contradicts_its_config_is_refused(build_dir, oracle, change, words):
    result = latens(build_dir, "run", oracle / "deepseek_v3", "Hi", "--hf-overrides", json.dumps(change))
    assert_refused(result, *words)


def test_fp8_scales_are_never_misaligned(build_dir, tmp_path):
    config, flags = MODELS["deepseek_v3"]["config"] | {"qk_rope_head_dim": 6}, ["--kv-cache-dtype", "fp8"]
    assert_refused(plan(build_dir, tmp_path, config, *flags, "--block-size", 1), "--block-size of 4")
    assert plan(build_dir, tmp_path, config, *flags, "--block-size", 4).returncode == 0


@pytest.mark.parametrize("fault", ["misshapen", "missing"])
def test_bad_fp8_scales_are_refused(build_dir, oracle, tmp_path, fault):
    folder = shutil.copytree(oracle / "deepseek_v32-fp8", tmp_path / "model")
    content = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header, name = json.loads(content[8:end]), "model.layers.1.self_attn.kv_a_proj_with_mqa.weight_scale_inv"
    entry = header.pop(name)
    header |= {name: entry | {"shape": entry["shape"][::-1]}} if fault == "misshapen" else {"other": entry}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
    assert_refused(latens(build_dir, "run", folder, "Hi"), name)


@pytest.mark.parametrize(
    "cache, row, key", [("auto", 1152, 256), ("fp8", 656, 132), ("fp8_ds_mla", 656, 132)]
)
def test_only_layers_with_an_indexer_keep_its_keys(build_dir, data_dir, tmp_path, cache, row, key):
    config = json.loads((data_dir / "configs" / "GLM-5.2.json").read_text())
    flags = ["--device-memory", 2000, "--kv-cache-dtype", cache]
    for form in (config, config | {"indexer_types": None}):
        assert plan(build_dir, tmp_path, form, *flags).returncode == 0
        assert json.loads((tmp_path / "plan.json").read_text())["token_bytes"] == 78 * row + 21 * key


def test_a_forced_back_end_that_cannot_work_is_refused(build_dir, oracle):
    result = latens(
        build_dir, "run", oracle / "youtu", "Hi", "--device", "cpu", "--attention-backend", "hopper"
    )
    assert_refused(result, "hopper", "auto")


@pytest.mark.device
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "kimi_linear", "hy_v4"])
def test_nan_fails_only_the_requests_that_meet_it(serve, oracle, tmp_path, name, dtype):
    folder = shutil.copytree(oracle / name, tmp_path / name)
    content = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    start += json.loads(content[8:start])["model.embed_tokens.weight"]["data_offsets"][0]
    content[start : start + 2] = b"\xff\xff"  # in the embedding of token 0
    (folder / "model.safetensors").write_bytes(content)
    cases = load_cases(folder)
    good = [cases[label]["prompt"] for label in ("len7", "len50", "len300")]
    with serve(folder, "--dtype", dtype) as server:
        bad = [server.send("/v1/completions", prompt=[*p, 0, *p], max_tokens=8) for p in 3 * good]
        reply = server.complete(good, max_tokens=8, logprobs=0, ignore_eos=True)
        assert all(-20 < x <= 0 for choice in reply["choices"] for x in choice["logprobs"]["token_logprobs"])
        for connection in bad:
            with connection:
                assert connection.recv(64).startswith(b"HTTP/1.1 500")
        if dtype == "float32":
            check_together(server, [cases["len50"], cases["len300"]], salted=False)
            check(server, cases["fork1"])


@pytest.mark.device
@pytest.mark.parametrize(
    "name", ["deepseek_v2", "deepseek_v3", "kimi_linear", "kimi_k3", "qwen3", "hy_v4", "deepseek_v32-fp8"]
)
def test_dummy_weights_stay_finite_and_use_every_expert(build_dir, device, tmp_path, name):
    config = MODELS[name]["config"]
    layers = config["num_hidden_layers"] if name in ("kimi_linear", "kimi_k3", "hy_v4") else 30
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    flags = [
        "--model",
        tmp_path,
        "--load-format",
        "dummy",
        "--device",
        device,
        "--kv-cache-memory-bytes",
        2**28,
    ]
    flags += [
        "--batch-size",
        32,
        "--input-len",
        2,
        "--output-len",
        6,
        "--num-iters",
        1,
        "--num-iters-warmup",
        0,
    ]
    result = latens(build_dir, "bench", "latency", *flags, "--output-json", tmp_path / "result.json")
    assert result.returncode == 0, result.stderr
    experts = config.get("n_routed_experts", config.get("num_experts", 0)) * (layers - 1)
    assert json.loads((tmp_path / "result.json").read_text())["decode_step_experts"] >= 0.9 * experts
