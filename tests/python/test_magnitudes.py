"""Latents and keys of any size are normalised and cached accurately; the pool knows which rows changed."""

import json
import re
import shutil

import pytest
from parity import AS_IDS, TOLERANCE, check, load_cases
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.device


def edited(source, target, edit):
    """A copy of a checkpoint, after `edit` has changed its dictionary of tensors."""
    folder = shutil.copytree(source, target / source.name)
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


def scale(weights, pattern, factor, part=lambda tensor: tensor):
    names = [name for name in weights if re.search(pattern, name)]
    assert names, pattern
    for name in names:
        part(weights[name]).mul_(factor)


def prompt_logprobs(server, prompt):
    reply = server.complete(prompt, max_tokens=0, echo=True, logprobs=0, **AS_IDS)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def resize_latents(weights, latent, rotated):
    """By powers of two, and undone by what reads them, so the model computes exactly what it did."""
    scale(weights, "kv_a_layernorm", latent)
    scale(weights, "kv_b_proj", 1 / latent)
    scale(weights, "kv_a_proj_with_mqa", rotated, lambda w: w[-64:])
    scale(weights, "q_b_proj", 1 / rotated, lambda w: w.view(8, -1, w.shape[1])[:, -64:])


def resize_heads(weights, keys, values):
    """Only the first of two KV heads."""
    for name, factor in ("k", keys), ("q", 1 / keys), ("v", values):
        scale(weights, rf"\.{name}_proj", factor, lambda w: w[: len(w) // 2])
    scale(weights, "o_proj", 1 / values, lambda w: w[:, : w.shape[1] // 2])


@pytest.mark.parametrize(
    "name, cache, resize",
    [
        ("youtu", "fp8", resize_latents),
        ("youtu", "fp8_ds_mla", resize_latents),
        ("deepseek_v32", "fp8", resize_latents),
        ("qwen2", "fp8", resize_heads),
    ],
)
def test_an_fp8_cache_rounds_alike_at_any_magnitude(serve, oracle, tmp_path, name, cache, resize):
    def answers(model):
        with serve(model, "--kv-cache-dtype", cache) as server:
            return prompt_logprobs(server, load_cases(oracle / name)["len70"]["prompt"])

    expected = answers(oracle / name)
    for i, sizes in enumerate([(2**-24, 2**12), (2**12, 2**-24)]):
        model = edited(oracle / name, tmp_path / str(i), lambda weights, sizes=sizes: resize(weights, *sizes))
        assert answers(model) == pytest.approx(expected, abs=TOLERANCE)


def test_row_scales_cross_the_pool_between_layouts(serve, oracle, tmp_path):
    """Each rank has its own heads' scales."""
    model = edited(oracle / "qwen2", tmp_path, lambda weights: resize_heads(weights, 2**9, 2**-9))
    prompt, replies = load_cases(model)["len70"]["prompt"], []
    for ranks in 2, 1:
        flags = ["--kv-cache-dtype", "fp8", "--kv-pool", f"file://{tmp_path}/pool", "-tp", ranks]
        with serve(model, *flags) as server:
            replies.append(server.complete(prompt, max_tokens=1, logprobs=0))
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 69
    cold, restored = (reply["choices"][0]["logprobs"]["token_logprobs"] for reply in replies)
    assert restored == pytest.approx(cold, abs=0.02)


@pytest.mark.parametrize("name", ["glm4_moe_lite", "glm_moe_dsa", "hy_v4", "kimi_linear", "kimi_k31"])
def test_small_latents_take_the_epsilon_of_their_family(serve, oracle, tmp_path, name):
    import oracle as reference
    import torch

    def shrink(weights):
        scale(weights, "kv_a_proj_with_mqa", 2**-8, lambda w: w[:-64])
        if name != "kimi_linear":
            scale(weights, r"q_a_proj|indexer\.wk", 2**-8)

    folder, prompt = edited(oracle / name, tmp_path, shrink), load_cases(oracle / name)["len70"]["prompt"]
    model = reference.load(reference.SPECS[name]["config"], reference.effective_weights(folder))
    for path, module in model.named_modules() if name != "kimi_k31" else ():  # which is not transformers'
        if path.endswith("_a_layernorm"):
            module.variance_epsilon = 1e-6 if name == "kimi_linear" else 1e-5
        elif path.endswith("indexer.k_norm"):
            module.eps = 1e-6
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(69), prompt[1:]]
    with serve(folder) as server:
        assert prompt_logprobs(server, prompt) == pytest.approx(expected.tolist(), abs=TOLERANCE)


def calibrate(weights):
    import torch

    weights |= {f"model.layers.{i}.self_attn.k_scale": torch.tensor(0.05) for i in range(3)}


# The least key that the first release wrote for the prompt [5, 6, 7], and whether its rows were right.
FIRST_RELEASE = [
    ("youtu", [], "048fa3c4fd9f", True),
    ("kimi_linear", [], "105be6685016", True),
    ("deepseek_v32", ["--kv-cache-dtype", "fp8_ds_mla"], "0b2799794866", True),
    ("calibrated", ["--kv-cache-dtype", "fp8"], "1e093b4d5b9e", True),
    ("glm4_moe_lite", ["--hf-overrides", '{"rms_norm_eps": 1e-6}'], "342fd0ee9060", True),
    ("glm4_moe_lite", [], "4ccbf585d461", False),
    ("glm_moe_dsa", [], "038e49ea40bb", False),
    ("hy_v4", [], "1069a96f9642", False),
    ("youtu", ["--kv-cache-dtype", "fp8"], "252083215622", False),
    ("deepseek_v32", ["--kv-cache-dtype", "fp8"], "08428876e1f1", False),
]


@pytest.mark.parametrize("name, flags, key, were_right", FIRST_RELEASE)
def test_pool_keys_change_only_with_the_numbers(serve, oracle, tmp_path, name, flags, key, were_right):
    model = edited(oracle / "youtu", tmp_path, calibrate) if name == "calibrated" else oracle / name
    with serve(model, "--kv-pool", f"file://{tmp_path}/pool", *flags) as server:
        server.complete([5, 6, 7], max_tokens=1)
    keys = sorted(file.stem[:12] for file in tmp_path.glob("pool/*/*.kv"))
    assert keys and (key in keys) == were_right


def test_ways_to_say_which_layers_have_an_indexer(serve, oracle, tmp_path):
    """The checkpoint has an indexer in every layer. Overrides leave out those that were added."""

    def add_indexers(weights):
        for name in [name for name in weights if ".layers.0.self_attn.indexer." in name]:
            weights |= {name.replace(".0.", f".{layer}."): weights[name].clone() for layer in (1, 3)}

    model = edited(oracle / "glm_moe_dsa", tmp_path, add_indexers)
    config = json.loads((model / "config.json").read_text())
    config |= {"indexer_types": 4 * ["full"], "layer_types": 4 * ["indexed_attention"]}
    (model / "config.json").write_text(json.dumps(config))
    for overrides in {"index_topk_pattern": "FSFS"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}:
        with serve(model, "--hf-overrides", json.dumps(overrides)) as server:
            check(server, load_cases(model)["len300"], count=4)
