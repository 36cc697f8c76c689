"""Checkpoints in the published weight formats, as their own libraries pack them."""

import json
import re
import shutil
import statistics

import layerwise
import pytest
import torch
from bounds import bounds_of
from format_models import FORMATS, FP8, GPTQ, MXFP4
from oracle_models import MODELS, VOCAB
from parity import check_together, drafting, feed, load_cases, mean_error
from safetensors.torch import load_file, save_file
from test_models import assert_refused, latens, plan
from test_quantization import planned_bytes
from traces import Trace

WITH_FP8_ACTIVATIONS = ("compressed-floats", "modelopt-mixed", "w4afp8")  # on sm_90, for blocks of 128


@pytest.mark.device
@pytest.mark.parametrize(
    "name, layout",
    [(name, "") for name in FORMATS]
    + [("compressed-integers", "-tp 2"), ("compressed-floats", "-tp 3"), ("modelopt-nvfp4", "-tp 2")]
    + [("awq", "-tp 3"), ("gptq", "-tp 2"), ("fp8-with-fp4-experts", "-tp 2 -ep")],
)
def test_answers_are_those_of_the_dequantised_model(serve, oracle, name, layout):
    drafts = FORMATS[name]["mtp"]
    with serve(
        oracle / name, *layout.split(), "--threads", 1, *(drafting("mtp") if drafts else ())
    ) as server:
        check_together(server, list(load_cases(oracle / name).values()), count=8)
        assert ("ranks cut" in server.log()) == (layout == "-tp 3") and "widened" not in server.log()
        assert not drafts or server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


@pytest.mark.device
@pytest.mark.parametrize("name", FORMATS)
def test_bfloat16_block_by_block(serve, oracle, device, tmp_path, name):
    with serve(oracle / name, "--dtype", "bfloat16", "--trace-dir", tmp_path) as server:
        replies = layerwise.converse(server, VOCAB, 120)
    bounds = bounds_of(
        "deepseek_v32-fp8" if name in WITH_FP8_ACTIVATIONS else "deepseek_v3-packed", device, "auto"
    )
    worst = layerwise.Reference(oracle / name / "dequantised").compare(
        Trace(tmp_path), replies, "auto", bounds
    )
    print(name, layerwise.summary(worst))
    assert not layerwise.failures(worst, bounds)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("name", [name for name, spec in FORMATS.items() if not spec["mtp"]])
def test_the_plan_is_the_size_of_the_file(build_dir, oracle, tmp_path, name):
    """kv_b_proj is widened, 4-bit codes that the file has in bytes are not, and scales may repeat."""
    config = json.loads((oracle / name / "config.json").read_text())
    sizes = {
        n: t.nbytes for n, t in tensors_of(oracle / name).items() if not re.search("kv_b_proj|g_idx|bias", n)
    }
    in_bytes = [
        n for n in sizes if name == "compressed-integers" and re.match(r"model.layers.3.*proj.*weight$", n)
    ]
    widened = config["num_hidden_layers"] * 2 * 8 * (64 + 48) * 128
    expected = sum(sizes.values()) - sum(sizes[n] for n in in_bytes) / 2 + widened
    assert 1 <= planned_bytes(build_dir, tmp_path, config, "--device", "cpu") / expected < 1.03


def nvfp4_bytes(config, dense_layers, wide_attention):
    """Counted from the architecture: NVFP4 takes 4.5 bits a weight, and all else 16."""
    c = config.get("text_config", config)
    hidden, heads, layers = c["hidden_size"], c["num_attention_heads"], c["num_hidden_layers"]
    expert, sparse = 3 * hidden * c["moe_intermediate_size"], layers - c["first_k_dense_replace"]
    output = layers * heads * c["v_head_dim"] * hidden
    others = hidden * (c["q_lora_rank"] + c["kv_lora_rank"] + 64)
    others += heads * c["q_lora_rank"] * (c["qk_nope_head_dim"] + 64)
    others += heads * c["kv_lora_rank"] * (c["qk_nope_head_dim"] + c["v_head_dim"])
    dense = dense_layers * 3 * hidden * c["intermediate_size"]
    indexed = c["indexer_types"].count("full") if "indexer_types" in c else layers
    indexers = indexed * c.get("index_n_heads", 0) * (128 * c["q_lora_rank"] + hidden)
    narrow = sparse * c["n_routed_experts"] * expert
    either = output + dense + sparse * expert
    wide = layers * others + indexers + (2 * c["vocab_size"] + sparse * c["n_routed_experts"]) * hidden
    return narrow * 4.5 / 8 + either * (2 if wide_attention else 4.5 / 8) + 2 * wide


@pytest.mark.parametrize(
    "name, dense, wide", [("DeepSeek-V3.2", 3, False), ("GLM-5.2", 3, True), ("Kimi-K2.6", 1, True)]
)
def test_nvidias_checkpoints_are_planned_at_their_size(build_dir, data_dir, tmp_path, name, dense, wide):
    shutil.copy(
        data_dir / "configs" / f"{name}-NVFP4.hf_quant_config.json", tmp_path / "hf_quant_config.json"
    )
    config = json.loads((data_dir / "configs" / f"{name}-NVFP4.json").read_text())
    planned = planned_bytes(build_dir, tmp_path, config, "--device-memory", 2000, "--max-model-len", 4096)
    assert planned == pytest.approx(nvfp4_bytes(config, dense, wide), rel=0.001)


def test_nvidias_deepseek_v4_has_a_quarter_of_a_bit_more_in_its_experts(build_dir, data_dir, tmp_path):
    configs = [
        json.loads((data_dir / "configs" / f"DeepSeek-V4-Flash{end}.json").read_text())
        for end in ("", "-NVFP4")
    ]
    own, nvidias = (planned_bytes(build_dir, tmp_path, config, "--device-memory", 2000) for config in configs)
    assert nvidias - own == pytest.approx(43 * 256 * 3 * 4096 * 2048 / 32, rel=0.001)


@pytest.mark.device
@pytest.mark.parametrize("name", ["compressed-floats", "awq"])
def test_dummy_weights_keep_their_size(serve, oracle, tmp_path, name):
    def mean_logprob(*flags):
        with serve(oracle / name, "--load-format", "dummy", *flags) as server:
            reply = server.complete(list(range(10, 400)), max_tokens=0, echo=True, logprobs=0)
            return statistics.mean(reply["choices"][0]["logprobs"]["token_logprobs"][1:])

    assert mean_logprob() == pytest.approx(
        mean_logprob("--hf-overrides", '{"quantization_config": null}'), abs=0.25
    )


def test_8_bits_are_converted_to_4(serve, oracle, tmp_path):
    with serve(oracle / "compressed-floats", "-q", "int4") as server:
        for case, whole, _ in feed(server, [load_cases(oracle / "compressed-floats")["len70"]]):
            assert 0.01 < mean_error(case, whole) < 1


UP = "model.layers.0.mlp.experts.1.up_proj."


def changed(oracle, tmp_path, name, part, change):
    """A copy of the checkpoint. A `change` that returns None drops the tensor."""
    folder, tensors = shutil.copytree(oracle / name, tmp_path / "model"), tensors_of(oracle / name)
    tensors[part] = change(tensors[part if part in tensors else "model.norm.weight"])
    save_file(
        {n: t.contiguous().clone() for n, t in tensors.items() if t is not None}, folder / "model.safetensors"
    )
    return folder


@pytest.mark.parametrize(
    "name, part, change, word",
    [
        ("modelopt-nvfp4", UP + "weight_scale_2", lambda t: None, "no tensor"),
        ("modelopt-nvfp4", UP + "weight_scale_2", lambda t: t / 0, "positive"),
        ("modelopt-nvfp4", UP + "weight_scale", lambda t: t[:, :8], "do not suit"),
        ("modelopt-nvfp4", UP + "weight", lambda t: t[:, 1:], "shape"),
        ("modelopt-nvfp4", UP + "pre_quant_scale", lambda t: t, "no use for"),
        ("compressed-floats", UP + "weight_global_scale", lambda t: t * 0, "positive"),
        ("compressed-integers", UP + "weight_zero_point", lambda t: None, "no tensor"),
        ("compressed-integers", UP.replace("0", "3") + "weight", lambda t: t * 9, "config says 4"),
        ("awq", UP + "qzeros", lambda t: t.T, "shape"),
        ("awq", UP + "qzeros", lambda t: t.float(), "I32"),
        ("awq", UP + "scales", lambda t: t[:, :192], "do not suit"),
        ("gptq", UP + "g_idx", lambda t: t.flip(0), "permutes"),
        ("gptq", UP + "bias", lambda t: t + 1, "no use for"),
    ],
)
def test_bad_tensors_are_refused_by_name(build_dir, oracle, tmp_path, name, part, change, word):
    assert_refused(latens(build_dir, "run", changed(oracle, tmp_path, name, part, change), "Hi"), part, word)


E4M3_NAN, E8M0_NAN, INFINITY = -1, -1, float("inf")
BLOCKS = "model.layers.1.self_attn."


def with_element(value, place):
    """An integer is the element's byte."""

    def change(tensor):
        tensor = tensor.clone()
        (tensor.view(torch.int8) if isinstance(value, int) else tensor).view(-1)[place] = value
        return tensor

    return change


@pytest.mark.parametrize(
    "name, part, value, flags",
    [
        ("deepseek_v32-fp8", BLOCKS + "o_proj.weight", 0x7F, ""),
        ("deepseek_v32-fp8", BLOCKS + "o_proj.weight", E4M3_NAN, "-tp 2"),
        ("deepseek_v32-fp8", BLOCKS + "kv_b_proj.weight", E4M3_NAN, ""),  # which is widened
        ("deepseek_v32-fp8", BLOCKS + "o_proj.weight_scale_inv", INFINITY, ""),
        ("deepseek_v32-fp8", BLOCKS + "o_proj.weight_scale_inv", float("nan"), "-q int8"),
        ("deepseek_v3", BLOCKS + "o_proj.weight", float("nan"), "-q fp8"),
        ("compressed-floats", UP + "weight_scale", 0x7F, ""),  # NVFP4
        ("compressed-floats", UP.replace("0", "1") + "weight", 0x7F, ""),  # MXFP8
        ("compressed-floats", UP.replace("0", "1") + "weight_scale", E8M0_NAN, ""),
        ("compressed-floats", UP.replace("0", "2") + "weight_scale", -INFINITY, ""),  # one for the tensor
        ("quark", UP + "weight_scale", E8M0_NAN, ""),
        ("awq", UP + "scales", INFINITY, ""),
        ("deepseek_v41", "layers.1.engram.embed.weight", E4M3_NAN, ""),
        ("deepseek_v41", "layers.1.engram.embed.scale", E8M0_NAN, ""),
    ],
)
@pytest.mark.parametrize("place", [0, -1])
def test_nan_in_narrow_weights_is_refused_by_name(
    build_dir, oracle, tmp_path, name, part, value, flags, place
):
    model = changed(oracle, tmp_path, name, part, with_element(value, place))
    result = latens(build_dir, "run", model, "Hi", *flags.split())
    assert result.returncode == 1 and f"tensor {part} holds NaN" in result.stderr.splitlines()[-1]


def test_nan_in_a_tensor_that_is_not_read_does_no_harm(build_dir, oracle, tmp_path):
    """It is of the MTP layer."""
    model = changed(oracle, tmp_path, "awq", UP.replace("0", "2") + "scales", with_element(INFINITY, 0))
    assert latens(build_dir, "run", model, "Hi", "--max-tokens", 1).returncode == 0


def test_codes_need_a_config_that_declares_them(build_dir, oracle):
    result = latens(
        build_dir, "run", oracle / "gptq", "Hi", "--hf-overrides", '{"quantization_config": null}'
    )
    assert_refused(result, "qweight", "no quantization_config")


@pytest.mark.parametrize("name, part", [("awq", "qzeros"), ("quark", "weight")])
def test_the_pool_tells_integer_tensors_apart(serve, oracle, tmp_path, name, part):
    def hit(model):
        with serve(model, "--kv-pool", f"file://{tmp_path}/pool") as server:
            return server.complete(list(range(10, 50)), max_tokens=1)["usage"]["prompt_tokens_details"][
                "cached_tokens"
            ]

    tuned = changed(oracle, tmp_path, name, UP + part, lambda t: ~t)
    assert [hit(oracle / name), hit(tuned), hit(oracle / name)] == [0, 0, 39]


AWQ = FORMATS["awq"]["settings"]
QUARK = FORMATS["quark"]["settings"]


@pytest.mark.parametrize(
    "settings, word",
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"bits": 3}, "bits"),
        (AWQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"bits": 8, "sym": False}, "sym"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {".*": {"bits": 2}}}, "bits"),
        (FP8 | {"weight_block_size": [1, 16]}, "weight_block_size"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"expert_dtype": "int2"}, "expert_dtype"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "INT4"}}}, "INT4"),
        (QUARK | {"global_quant_config": {"weight": MXFP4 | {"dtype": "fp6_e2m3"}}}, "fp6_e2m3"),
        (QUARK | {"algo_config": [{"name": "rotation"}]}, "rotation"),
    ],
)
def test_an_unknown_format_is_refused_from_the_config(build_dir, tmp_path, settings, word):
    assert_refused(
        plan(build_dir, tmp_path, MODELS["llama"]["config"] | {"quantization_config": settings}), word
    )


def test_modelopts_own_file_is_checked_too(build_dir, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A16_AWQ"}}')
    assert_refused(plan(build_dir, tmp_path, MODELS["llama"]["config"]), "hf_quant_config.json", "W4A16_AWQ")
    (tmp_path / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "NVFP4", "group_size": 16.0}}'
    )
    assert plan(build_dir, tmp_path, MODELS["llama"]["config"]).returncode == 0
