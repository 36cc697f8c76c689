"""bench/cpu.py: the models that it writes for llama.cpp, its search of settings, and its limits."""

import importlib
import json
import math

import gguf
import pytest
from test_bench_scripts import BENCH, measure, run

V2_LITE = {
    "model_type": "deepseek_v2",
    "num_hidden_layers": 27,
    "first_k_dense_replace": 1,
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": False,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "num_attention_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "mscale_all_dim": 0.707,
        "original_max_position_embeddings": 4096,
    },
}
TINY = V2_LITE | {"num_hidden_layers": 2, "vocab_size": 300, "num_attention_heads": 1, "n_routed_experts": 8}
TINY |= dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size", "kv_lora_rank"], 64)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


@pytest.mark.parametrize("format_name", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_gguf_holds_weights_that_keep_the_size_of_their_input(load, tmp_path, format_name):
    load("random_gguf").write(tmp_path / "model.gguf", TINY, format_name)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    experts, router = tensors["blk.1.ffn_down_exps.weight"], tensors["blk.1.ffn_gate_inp.weight"]
    assert (experts.tensor_type.name, router.tensor_type.name) == (format_name, "F32")
    weights = gguf.dequantize(experts.data, experts.tensor_type)
    assert weights.shape == (8, 64, 64) and weights.std() == pytest.approx(64**-0.5, rel=0.05)


def test_work_agrees_with_the_published_size_of_the_model(load):
    cpu = load("cpu")
    parameters = sum(math.prod(tensor.shape) for tensor in load("random_gguf").tensors(V2_LITE))
    read, products = cpu.weight_work(V2_LITE, cpu.WORKLOADS["decode"])
    assert parameters == 15_706_484_224
    assert read == pytest.approx(products) and 2.4e9 < read < 2.5e9

    machine = {"read_bandwidth": 25e9, "fp32_peak": 200e9}
    limits = [cpu.limit_of(V2_LITE, cpu.WORKLOADS[name], 16, machine) for name in ("decode", "prefill")]
    assert [limit["bound"] for limit in limits] == ["bandwidth", "arithmetic"]
    assert limits[0]["tokens_per_second"] == pytest.approx(25e9 / (2 * read), rel=0.01)


@pytest.mark.parametrize(("shape", "layers", "billions"), [("glm-flash", 47, 30), ("kimi-linear", 27, 49)])
def test_other_shapes_have_their_published_size(load, shape, layers, billions):
    tensors = load("random_gguf").tensors(load("cpu").cut_config(shape, layers))
    assert round(sum(math.prod(tensor.shape) for tensor in tensors) / 1e9) == billions


def test_a_peer_gets_its_fastest_settings_and_is_searched_once(load, tmp_path, monkeypatch):
    peers = load("cpu_peers")
    for name in ("llama.h", "ggml.h", "libllama.so"):
        (tmp_path / name).touch()
    monkeypatch.setattr(peers, "compile_program", lambda *_: None)
    peer, workload = peers.Peer("ik_llama.cpp", tmp_path, tmp_path, TINY, 2), peers.Workload(1, 0, 512, 1)
    best = {"format": "F16", "repack": True, "huge_pages": False, "merge": False, "bf16_cache": True}
    best |= {"flash_attention": False, "ubatch": 256, "mla": 1, "attention_mib": 0}

    def speed(_, settings):
        if settings["merge"]:
            raise peers.PeerFailed
        return {"tokens_per_second": len(settings.items() & best.items())}

    peer.run = speed
    assert peer.trials(workload, 16)[0]["settings"] == best | {"mla": 3, "attention_mib": 256}
    assert peer.trials(workload._replace(depth=16384), 16)[0]["settings"] == best
    peer.run = None
    assert [trial["settings"]["merge"] for trial in peer.trials(workload, 16) if "failed" in trial] == [True]


def test_the_script_reports_a_share_of_the_limit_and_keeps_earlier_rows(build_dir, tmp_path):
    arguments = ["--work-dir", tmp_path / "work", "--shapes", "v2-lite", "--hf-overrides", json.dumps(TINY)]
    arguments += ["--bits", 4, "--threads", 1]
    for workload in "decode-8", "decode-8-http":
        flags = ["--workloads", workload, "--max-model-len", 64]
        text, results = measure("cpu.py", build_dir, tmp_path, *arguments, *flags)
    assert [row["workload"] for row in results["rows"]] == ["decode-8", "decode-8-http"]
    for row in results["rows"]:
        speed, limit = row["engines"]["Latens"]["tokens_per_second"], row["limit"]["tokens_per_second"]
        assert f"{speed:.1f}{speed / limit:7.0%}" in text
    assert 1e9 < results["machine"]["fp32_peak"] < 1e12  # the loop was not optimised away

    for flags, reason in [
        (["--hf-overrides", "{}"], "another model"),
        (["--llama-cpp", tmp_path], "no libllama.so"),
        (["--output-json", tmp_path / "results.json"], "another way"),
    ]:
        refused = run("cpu.py", build_dir / "latens", *arguments, *flags)
        assert refused.returncode == 1 and reason in refused.stderr
