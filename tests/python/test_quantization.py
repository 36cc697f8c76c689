"""Weights in int8, int4 and MXFP4: packed by compressed-tensors, or converted while loading."""

import copy
import json
import shutil
import statistics

import pytest
from oracle_models import GROUPED, MODELS, packing, packing_group
from parity import check, check_together, drafting, load_cases
from safetensors.numpy import load_file, save_file
from test_models import assert_refused, latens, plan

PACKED = "deepseek_v3-packed"


def start(serve, oracle, name, *flags):
    return serve(oracle / name, *GROUPED[name]["flags"], *flags)


@pytest.mark.device
@pytest.mark.parametrize(
    "name, layout, warning",
    [
        (PACKED, "", ""),
        (PACKED, "-tp 2 -ep", ""),  # groups of 128 become two of 64
        (PACKED, "-tp 3", "ranks cut"),  # with idle columns
        ("qwen3-to-int8", "", ""),
        ("qwen3-to-int8", "-tp 2 -pp 2", ""),
        ("qwen3-to-int8", "-tp 3", "ranks cut"),
        ("deepseek_v3-fp8-to-int8", "", ""),
        ("deepseek_v3-fp8-to-int8", "-tp 2", ""),
        ("mtp-to-int4", "", "3 matrices are not made int4"),
        ("mtp-to-int4", "-tp 3", "3 matrices are not made int4"),
        ("mtp-to-int4", "-pp 2", "3 matrices are not made int4"),
    ],
)
def test_answers_are_those_of_the_dequantised_model(serve, oracle, name, layout, warning):
    flags = [*layout.split(), "--threads", 1, *(drafting("mtp") if GROUPED[name]["mtp"] else ())]
    with start(serve, oracle, name, *flags) as server:
        check_together(server, list(load_cases(oracle / name).values()), count=8)
        assert warning in server.log() and bool(warning) == ("matrices" in server.log())
        if GROUPED[name]["mtp"]:
            assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


def rewritten(oracle, tmp_path, change):
    """A copy of the packed checkpoint, after `change` has had its tensors."""
    folder = shutil.copytree(oracle / PACKED, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_scales_in_float32_give_the_same_answers(serve, oracle, tmp_path):
    def widen(tensors):
        scales = [n for n, t in tensors.items() if n.endswith("_scale") and t.dtype == "float16"]
        tensors |= {name: tensors[name].astype("float32") for name in scales}

    with serve(rewritten(oracle, tmp_path, widen)) as server:
        check(server, load_cases(oracle / PACKED)["len7"], count=4)
        assert "widened" not in server.log()


UP = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda t: t.pop(f"{UP}_scale"), [f"no tensor {UP}_scale"]),
        (lambda t: t.update({f"{UP}_scale": t[f"{UP}_scale"][:, :3].copy()}), [f"{UP}_scale", "by 3 scales"]),
        (lambda t: t.update({f"{UP}_scale": t[f"{UP}_scale"][:, :0].copy()}), [f"{UP}_scale", "by 0 scales"]),
        (lambda t: t.update({f"{UP}_scale": t[f"{UP}_scale"][:, :4].copy()}), ["layer 1", "kinds of scales"]),
        (lambda t: t.update({f"{UP}_scale": t[f"{UP}_scale"].astype("uint8")}), ["of U8", "do not suit"]),
        (lambda t: t.update({f"{UP}_packed": t[f"{UP}_packed"][1:]}), [f"{UP}_packed", "shape"]),
        (lambda t: t.update({f"{UP}_packed": t[f"{UP}_packed"].view("int16")}), [f"{UP}_packed", "I16"]),
        (lambda t: t.update({f"{UP}_zero_point": t[f"{UP}_packed"]}), [f"{UP}_zero_point", "no use for"]),
    ],
)
def test_bad_packed_tensors_are_refused(build_dir, oracle, tmp_path, change, words):
    assert_refused(latens(build_dir, "run", rewritten(oracle, tmp_path, change), "Hi"), *words)


def test_the_pool_tells_packed_weights_apart(serve, oracle, tmp_path):
    def hit(model):
        with serve(model, "--kv-pool", f"file://{tmp_path}/pool") as server:
            usage = server.complete(list(range(10, 50)), max_tokens=1)["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

    tuned = rewritten(oracle, tmp_path, lambda t: t.update({f"{UP}_packed": ~t[f"{UP}_packed"]}))
    assert [hit(oracle / PACKED), hit(tuned), hit(oracle / PACKED)] == [0, 0, 39]


@pytest.mark.parametrize(
    "config, word",
    [
        (packing(packing_group(symmetric=False, num_bits=8)), "symmetric"),
        (packing(packing_group(actorder="group")), "actorder"),
        (packing(packing_group(num_bits=3)), "num_bits"),
        (packing(packing_group(type="float")), "type"),
        (packing(packing_group(strategy="block")), "strategy"),
        (packing(packing_group(group_size=16)), "group_size"),
        (packing(packing_group(group_size=None)), "group_size"),
        (packing(packing_group() | {"output_activations": {"num_bits": 8}}), "output_activations"),
        (packing(packing_group(), format="mxfp6-pack-quantized"), "mxfp6"),
        (packing(packing_group(), kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
        (packing(packing_group(), transform_config={"config_groups": {}}), "transform_config"),
        (packing(packing_group(), sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (packing(packing_group(), ignore=["re:("]), "regular expression"),
        (packing(packing_group(), ignore=[3]), "ignore"),
        (packing("W4A16"), "weights"),
    ],
)
def test_a_packing_is_refused_by_name(build_dir, tmp_path, config, word):
    result = plan(build_dir, tmp_path, MODELS["llama"]["config"] | {"quantization_config": config})
    assert_refused(result, "config.json", "quantization_config", word)


def test_vllms_name_for_the_format_must_match_the_checkpoint(build_dir, tmp_path):
    flag = ["--quantization", "compressed-tensors"]
    assert plan(build_dir, tmp_path, GROUPED[PACKED]["config"], *flag).returncode == 0
    assert_refused(plan(build_dir, tmp_path, MODELS["llama"]["config"], *flag), "needs a checkpoint", "int4")


def planned_bytes(build_dir, folder, config, *flags):
    result = plan(build_dir, folder, config, *flags)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "plan.json").read_text())["weight_bytes"]


def test_the_config_alone_tells_what_is_packed(build_dir, oracle, tmp_path):
    """Norms are widened to fp32, and kv_b_proj to bf16."""
    tensors = load_file(oracle / PACKED / "model.safetensors")
    stored = sum(t.nbytes for name, t in tensors.items() if "kv_b_proj" not in name)
    widened = sum(4 * t.nbytes for name, t in tensors.items() if "kv_b_proj.weight_packed" in name)
    planned = planned_bytes(build_dir, tmp_path, GROUPED[PACKED]["config"], "--device", "cpu")
    assert planned == pytest.approx(stored + widened, rel=0.005)
    config = copy.deepcopy(GROUPED[PACKED]["config"])
    groups = config["quantization_config"]["config_groups"]
    config["quantization_config"]["config_groups"] = dict(reversed(groups.items()))
    assert planned_bytes(build_dir, tmp_path, config, "--device", "cpu") == planned


@pytest.mark.parametrize("gib, advice, bits", [(20, "int8", 8.125), (12, "int4", 4.5)])
def test_a_model_that_does_not_fit_is_told_the_flag(build_dir, data_dir, tmp_path, gib, advice, bits):
    config = json.loads((data_dir / "configs" / "DeepSeek-V2-Lite.json").read_text())
    device = ["--device", "cpu", "--device-memory", gib]
    assert_refused(plan(build_dir, tmp_path, config, *device), "29.35 GiB", f"--quantization {advice}")
    table = (
        config["vocab_size"] * config["hidden_size"]
    )  # the embedding in 16 bits, the head in 8, its screen in 4
    expected = (15.7e9 - 2 * table) * bits / 8 + 3.5 * table
    assert planned_bytes(build_dir, tmp_path, config, *device, "-q", advice) == pytest.approx(
        expected, rel=0.012
    )


@pytest.mark.device
def test_dummy_weights_keep_their_size_in_every_format(serve, oracle, tmp_path):
    shutil.copy(oracle / PACKED / "tokenizer.json", tmp_path)

    def mean_logprob(config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with serve(tmp_path, "--load-format", "dummy", *flags) as server:
            reply = server.complete(list(range(10, 400)), max_tokens=0, echo=True, logprobs=0)
            return statistics.mean(reply["choices"][0]["logprobs"]["token_logprobs"][1:])

    config = GROUPED[PACKED]["config"]
    plain = config | {"quantization_config": None}
    formats = [mean_logprob(config), mean_logprob(plain, "-q", "int8"), mean_logprob(plain, "-q", "int4")]
    assert formats == pytest.approx(3 * [mean_logprob(plain)], abs=0.25)
