"""Tiny random checkpoints, spelled as their publishers spell real ones, and what transformers makes of them.

    oracle.py FOLDER NAME...

FOLDER/NAME gets the checkpoint and expected.json: greedy tokens and top log-probabilities, computed in fp32
from the files as reloaded. Both follow from a seed. A DSpark drafter, TARGET-dspark, comes after its target.
"""

import copy
import json
import math
import random
import re
import sys
import tempfile
from pathlib import Path

import oracle_groups
import torch
import transformers
from kimi_k3_reference import KimiK3, tensor_shapes
from oracle_dspark import Drafter
from oracle_models import DRAFTS, DSPARKS, GROUPED, MODELS, PREDICTING, STEPS, TOP, VOCAB, published_config
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave
from transformers.models.hy_v4 import modeling_hy_v4

# transformers 5.17 rotates HY V4 by halves. The released weights are laid out in adjacent pairs.
modeling_hy_v4.apply_rotary_pos_emb = apply_rotary_pos_emb_interleave

SPECS = MODELS | PREDICTING | GROUPED
MIN_MARGIN = 0.02  # prompts are redrawn until every greedy step wins by this much
SCORE_STD, LOGIT_STD = 2.0, 2.5  # the spread of attention scores and of logits
QUIET = 0.12  # where an MTP layer is to predict, blocks add this little, so the last token says most
SPECIALS = ["<|bos|>", "<|eos|>", "<|system|>", "<|user|>", "<|assistant|>"]

# The mean and standard deviation of the tensors that are not plain matrices, by name.
VECTORS = {
    r"e_score_correction_bias": (0.0, 0.15),
    r"compress_ape": (0.0, 1.0),
    r"sinks": (4.0, 1.5),
    r"A_log": (0.5, 0.7),
    r"dt_bias": (-4.5, 1.5),
    r"conv1d": (0.0, 0.5),
    r"[._]scale$": (0.8, 0.2),
    r"[._]base$|\.bias$": (0.0, 0.5),
    r"q_norm": (SCORE_STD, 0.25 * SCORE_STD),
    r"^model\.norm": (0.0, 1.0),  # mixed signs stop a tied head from echoing its input
    r"norm": (1.0, 0.25),
}
KEPT_IN_FP32 = r"A_log|dt_bias|(?<!block_sparse_moe)\.gate\.e_score|learnable_sink|\.hc_"
# save_pretrained gets these names wrong: its spelling, and that of real checkpoints.
RENAMES = {
    r"block_sparse_moe\.(gate|up|down)_proj": r"mlp.\1_proj",
    r"(mlp|shared_experts)\.linear_gate": r"\1.gate_proj",
    r"hc_pre\.(hc_attn_layer|hc_mlp_layer)": r"\1.hc_pre",
    r"hc_pre\.hc_head": "hc_head",
}
STORED_IN_FP8 = r"((?<!weights)_proj(_with_mqa)?|\.w[123])\.weight$|indexer\.(wq_b|wk)\.weight$"
CONVERTED_TO_FP8 = rf"^(?!.*(kv_b_proj|_res_proj|routed_expert_)).*({STORED_IN_FP8}|linear_gate)"
BLOCK = 128
LANGUAGE_MODEL, WITHIN_MODEL = "language_model.", "model.language_model."
TINY_VISION = dict(
    depth=1,
    hidden_size=16,
    num_heads=2,
    out_hidden_size=16,
    intermediate_size=16,
    projection_intermediate_size=16,
)
FOR_IMAGES = ["vision_tower.patch_embed.proj.weight", "mm_projector.proj.0.weight"]

CORPUS = """The engine reads a prompt, cuts it into tokens and answers one token at a time.
Latent attention keeps a single compressed vector for every position, shared between the heads.
A sparse indexer chooses which earlier positions matter; a router chooses the experts.
Linear layers carry a recurrent state instead, and a short convolution remembers recent inputs.
Requests with the same prefix reuse cached blocks, which saves both memory and work.
It's 2026, we've measured 1234567 steps, and they'll print: for (int i = 0; i < n; i++) sum += x[i];
Über café naïve 你好世界 привет мир 🙂"""
# The pre-tokenizer pattern that Llama 3 publishes.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<|' + m['role'] + '|>\\n' + m['content'] }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)


def build_tokenizer():
    bpe = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(SPLIT), "isolated"), byte_level])
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=SPECIALS, show_progress=False, initial_alphabet=byte_level.alphabet()
    )
    bpe.train_from_iterator([CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token=SPECIALS[0], eos_token=SPECIALS[1], chat_template=CHAT_TEMPLATE
    )


def distribution(name, fan_in, config):
    """The mean and standard deviation of one tensor, which keep activations near unit size."""
    for pattern, moments in VECTORS.items():
        if re.search(pattern, name):
            return moments
    gain = 1.0
    if "lm_head" in name or ("embed_tokens" in name and config["tie_word_embeddings"]):
        gain = LOGIT_STD
    elif "embed_tokens" in name:
        gain = math.sqrt(fan_in)
    elif re.search(r"self_attn\.q(_b)?_proj", name):
        scaling = config.get("rope_scaling") or {}
        mscale = 1 + 0.1 * scaling.get("mscale_all_dim", 0) * math.log(scaling.get("factor", 1))
        gain = SCORE_STD / mscale**2
    elif ".experts.down_proj" in name:
        gain = 1 / config["routed_scaling_factor"]
    # Kimi K3's. With gains of 1, rounding to bf16 in PyTorch moves one token in ten by more than 0.25.
    elif "routed_expert_up_proj" in name:
        gain = 1 / 3
    elif "_res_proj" in name:
        gain = 1 / 4
    return 0.0, gain / math.sqrt(fan_in)


def configure(config):
    """transformers knows Kimi K2 only as the DeepSeek V3 that it is."""
    model_type = config["model_type"].replace("kimi_k2", "deepseek_v3")
    fields = {key: copy.deepcopy(value) for key, value in config.items() if key != "quantization_config"}
    if model_type == "glm5_next_text":
        return AutoConfig.for_model("glm5_next", text_config=fields, vision_config=TINY_VISION)
    return AutoConfig.for_model(**fields | {"model_type": model_type})


def class_of(settings):
    if settings.model_type == "glm5_next":
        return transformers.Glm5NextForConditionalGeneration
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]


class LanguageModel(torch.nn.Module):
    """That of a multimodal model, which transformers has no class for."""

    def __init__(self, whole):
        super().__init__()
        self.model, self.lm_head, self.config = (
            whole.model.language_model,
            whole.lm_head,
            whole.config.text_config,
        )

    def forward(self, input_ids, logits_to_keep=0, **arguments):
        result = self.model(input_ids, **arguments)
        result.logits = self.lm_head(result.last_hidden_state[:, -logits_to_keep:])
        return result


def noise(shape, generator, std=1.0):
    """Sums of uniform integers are the same on every processor, which torch.randn's values are not."""
    return std / 1000 * torch.randint(-1000, 1001, (3, *shape), generator=generator).sum(0).double()


def spread(scales, shape):
    return scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: shape[0], : shape[1]]


def quantize(matrix):
    magnitudes = matrix.float().abs()[None]
    scales = torch.nn.functional.max_pool2d(magnitudes, BLOCK, ceil_mode=True)[0] / 448
    return (matrix.float() / spread(scales, matrix.shape)).to(torch.float8_e4m3fn), scales


def is_packed(config):
    return "config_groups" in config.get("quantization_config", {})


def convert_fused_experts(weights, quantization):
    """HY V4 stacks a layer's experts, and gate with up. The engine converts each matrix by itself."""
    conversions = {"int8": oracle_groups.round_to_int8, "int4": oracle_groups.round_to_int4}

    def convert(matrix):
        if quantization in conversions:
            return conversions[quantization](matrix.float())
        codes, scales = quantize(matrix)
        return codes.float() * spread(scales, matrix.shape)

    for name in [n for n in weights if re.search(r"experts\.(gate_up|down)_proj$", n)]:
        halves = 2 if "gate_up" in name else 1
        weights[name] = torch.stack([torch.cat([*map(convert, e.chunk(halves))]) for e in weights[name]])


def effective_weights(folder, quantization=None):
    """The weights in fp32, with narrow ones multiplied out, as they are under this --quantization."""
    config, converted = json.loads((folder / "config.json").read_text()), quantization == "fp8"
    weights = {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
    weights = {name.removeprefix(LANGUAGE_MODEL): t for name, t in weights.items() if name not in FOR_IMAGES}
    config = config.get("text_config", config)
    for name in [n for n in weights if converted and re.search(CONVERTED_TO_FP8, n)]:
        weights[name], weights[f"{name}_scale_inv"] = quantize(weights[name])
    for name in [n for n in weights if f"{n}_scale_inv" in weights]:
        weights[name] = weights[name].float() * spread(weights.pop(f"{name}_scale_inv"), weights[name].shape)
    if is_packed(config):
        oracle_groups.unpack(weights, config["quantization_config"])
    if quantization in ("int8", "int4"):
        oracle_groups.convert(weights, quantization, config["tie_word_embeddings"])
    if quantization in ("fp8", "int8", "int4"):
        convert_fused_experts(weights, quantization)
    return {name: tensor.float() for name, tensor in weights.items()}


def target_weights(folder, quantization=None):
    """Without an MTP layer, or any other past the config's."""
    config = json.loads((folder / "config.json").read_text())
    count = config.get("text_config", config)["num_hidden_layers"]
    weights = effective_weights(folder, quantization)
    numbers = {name: re.match(r"model\.(?:language_model\.)?layers\.(\d+)", name) for name in weights}
    return {name: weights[name] for name, number in numbers.items() if not number or int(number[1]) < count}


def save_shards(weights, out, shards):
    names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    files = {tensor: names[i % shards] for i, tensor in enumerate(sorted(weights))}
    for name in names:
        save_file({t: weights[t] for t in weights if files[t] == name}, out / name, metadata={"format": "pt"})
    (out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (out / "model.safetensors").unlink()


def is_k3(config):
    return "attn_res_block_size" in config


def random_k3_weights(config, generator):
    weights = {}
    for name, shape in sorted(tensor_shapes(config).items()):
        mean, std = distribution(name, shape[-1], config)
        dtype = torch.float32 if re.search(KEPT_IN_FP32, name) else getattr(torch, config["torch_dtype"])
        weights[name] = (mean + noise(shape, generator, std)).to(dtype)
    return weights


def random_weights(config, out, seed, quiet):
    """The model's class, and its tensors under their published names."""
    dtype, generator = getattr(torch, config["torch_dtype"]), torch.Generator().manual_seed(seed)
    if is_k3(config):
        return "KimiLinearForCausalLM", random_k3_weights(config, generator)
    model = class_of(configure(config))._from_config(configure(config), dtype=torch.float32)
    for name, tensor in sorted(model.state_dict().items()):
        mean, std = distribution(name, tensor.shape[-1], config)
        std *= QUIET if quiet and re.search("o_proj|down_proj", name) else 1
        tensor.copy_((mean + noise(tensor.shape, generator, std)).to(dtype))
    model.save_pretrained(out)

    weights = {}
    for name, tensor in load_file(out / "model.safetensors").items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor if re.search(KEPT_IN_FP32, name) else tensor.to(dtype)
    return type(model).__name__, weights


def mtp_weights(spec, target):
    """It passes the embedding through, with a little of the hidden vector, and so predicts much as the target
    chooses. The checkpoint repeats the target's embedding, and has a head that is nearly the target's."""
    config, generator = spec["config"], torch.Generator().manual_seed(2)
    hidden = config["hidden_size"]
    with tempfile.TemporaryDirectory() as folder:
        _, alone = random_weights(config | spec["mtp"], Path(folder), seed=1, quiet=True)
    layer = {
        n.partition(".layers.0.")[2]: t
        for n, t in alone.items()
        if re.search(r"\.layers\.0\.(?!hc_(attn|ffn)_[fbs])", n)
    }
    target = {name.replace(WITHIN_MODEL, "model."): tensor for name, tensor in target.items()}
    of_hidden = noise((hidden, hidden), generator, QUIET / math.sqrt(hidden))
    layer["eh_proj.weight"] = torch.cat([torch.eye(hidden), of_hidden], 1)
    layer |= {f"{x}norm.weight": 1 + noise((hidden,), generator, 0.05) for x in "eh"}
    layer["shared_head.norm.weight"] = target["model.norm.weight"] * (1 + noise((hidden,), generator, 0.05))
    layer["shared_head.head.weight"] = target["lm_head.weight"] * 1.25
    layer["embed_tokens.weight"] = target["model.embed_tokens.weight"].clone()
    if spec["wrapper"] == "glm5_next":  # which has neither
        del layer["embed_tokens.weight"], layer["shared_head.head.weight"]
    return {f"{mtp_prefix(spec)}{name}": tensor.bfloat16() for name, tensor in layer.items()}


def mtp_prefix(spec):
    root = WITHIN_MODEL if spec["wrapper"] == "glm5_next" else "model."
    return f"{root}layers.{spec['config']['num_hidden_layers']}."


def write_checkpoint(spec, out):
    config = spec["config"]
    architecture, weights = random_weights(config, out, seed=0, quiet=spec["mtp"])
    if spec["mtp"]:
        weights |= mtp_weights(spec, weights)
    if is_packed(config):
        oracle_groups.pack(weights, config["quantization_config"])
    in_fp8 = "quantization_config" in config and not is_packed(config)
    for name in [n for n in weights if in_fp8 and re.search(STORED_IN_FP8, n)]:
        weights[name], weights[f"{name}_scale_inv"] = quantize(weights[name])
    if spec["wrapper"] and spec["wrapper"].startswith("kimi"):
        weights = {LANGUAGE_MODEL + name: tensor for name, tensor in weights.items()}
        weights |= {name: torch.zeros(4, 4) for name in FOR_IMAGES}
        architecture = f"{spec['wrapper'].title().replace('_', '')}ForConditionalGeneration"
    out.mkdir(parents=True, exist_ok=True)
    save_file(weights, out / "model.safetensors", metadata={"format": "pt"})
    if spec["shards"] > 1:
        save_shards(weights, out, spec["shards"])
    build_tokenizer().save_pretrained(out)
    (out / "config.json").write_text(
        json.dumps({"architectures": [architecture]} | published_config(spec), indent=2)
    )


class GrowingLinear(torch.nn.Module):
    """transformers expands all of a context's latents in every step. This skips those of the last call."""

    def __init__(self, linear):
        super().__init__()
        self.linear, self.inputs, self.outputs = linear, torch.empty(0), None

    def forward(self, x):
        if torch.equal(x[..., :-1, :], self.inputs):
            self.outputs = torch.cat([self.outputs, self.linear(x[..., -1:, :])], -2)
        else:
            self.outputs = self.linear(x)
        self.inputs = x
        return self.outputs


def load(config, weights):
    if is_k3(config):
        return KimiK3(config, weights)
    settings = configure(config)
    model, info = class_of(settings).from_pretrained(
        None,
        config=settings,
        state_dict=weights,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(info.values()), info
    model = LanguageModel(model) if settings.model_type == "glm5_next" else model
    # transformers 5.17 has 1e-6 in the latent norms of these, and rms_norm_eps in HY V4's indexer.
    for name, module in model.named_modules() if config["model_type"].startswith(("glm", "hy_")) else ():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = model.config.rms_norm_eps
        elif name.endswith("indexer.k_norm"):
            module.eps = 1e-6
    for layer in model.model.layers:
        if hasattr(layer.self_attn, "kv_b_proj"):
            layer.self_attn.kv_b_proj = GrowingLinear(layer.self_attn.kv_b_proj)
    return model.eval()


def likeliest(logits):
    values, ids = (x.tolist() for x in logits.log_softmax(-1).topk(TOP))
    return {"top_ids": ids, "top_logprobs": [round(value, 6) for value in values]}


def continue_clearly(model, prompt):
    """Each step of greedy decoding, or None at a near-tie, a special token or a short loop."""
    steps, tokens, cache = [], prompt, None
    count = STEPS if len(prompt) < 1000 else 4  # transformers expands the whole context in every step
    for _ in range(count):
        result = model(torch.tensor([tokens]), past_key_values=cache, use_cache=True, logits_to_keep=1)
        steps.append(likeliest(result.logits[0, -1]))
        values, ids = steps[-1]["top_logprobs"], steps[-1]["top_ids"]
        repeats = len(steps) - len({step["top_ids"][0] for step in steps})
        if values[0] - values[1] < MIN_MARGIN or ids[0] < len(SPECIALS) or repeats > count // 2:
            return None
        tokens, cache = ids[:1], result.past_key_values
    return steps


def draw_case(model, draw):
    for _ in range(100):
        case = draw()
        if steps := continue_clearly(model, case["prompt"]):
            return case | {"output": [step["top_ids"][0] for step in steps], "steps": steps}
    raise RuntimeError("found no prompt with clear margins")


class OneStream(torch.nn.Module):
    """In the place of a hyper-connection, it leaves each of several equal streams a plain residual."""

    def forward(self, streams):
        ones = torch.ones_like(streams[..., 0])
        return ones, ones.diag_embed(), streams[..., 0, :]


def load_glm5_mtp(config, layer, weights):
    """What the layer lacks of a model is the target's."""
    own = {f"{WITHIN_MODEL}layers.0.{name}": tensor for name, tensor in layer.items()}
    own[f"{WITHIN_MODEL}norm.weight"] = own.pop(f"{WITHIN_MODEL}layers.0.shared_head.norm.weight")
    model = load(config, {n: t for n, t in weights.items() if not re.search(r"layers\.(?!0\.hc_)", n)} | own)
    model.model.layers[0].attn_hc = model.model.layers[0].ffn_hc = OneStream()
    return model


def load_layer_alone(config, layer):
    ends = {
        "model.embed_tokens": "embed_tokens",
        "model.norm": "shared_head.norm",
        "lm_head": "shared_head.head",
    }
    alone = {f"{name}.weight": layer.pop(f"{own}.weight") for name, own in ends.items()}
    return load(config, alone | {f"model.layers.0.{name}": tensor for name, tensor in layer.items()})


def load_mtp(spec, weights):
    """The MTP layer as a model of one layer, and the function that makes its input from tokens and the hidden
    vectors before them."""
    prefix = mtp_prefix(spec)
    layer = {
        name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)
    }
    joint, enorm, hnorm = (layer.pop(f"{name}.weight") for name in ("eh_proj", "enorm", "hnorm"))
    config = spec["config"] | spec["mtp"]
    model = load_glm5_mtp(config, layer, weights) if "mhc" in config else load_layer_alone(config, layer)

    def norm(x, gain):
        return torch.nn.functional.rms_norm(x, gain.shape, gain, spec["config"]["rms_norm_eps"])

    def join(tokens, hidden):
        return (
            torch.cat([norm(model.model.embed_tokens(torch.tensor(tokens)), enorm), norm(hidden, hnorm)], 1)
            @ joint.T
        )

    return model, join


def propose(model, mtp, case):
    """The MTP layer's greedy drafts after each of the first few output tokens."""
    layer, join = mtp
    tokens, runs = case["prompt"] + case["output"], []
    hidden = model.model(torch.tensor([tokens])).last_hidden_state[0]
    for length in range(len(case["prompt"]) + 1, len(case["prompt"]) + 7):
        inputs, run = join(tokens[1:length], hidden[: length - 1]), []
        for _ in range(DRAFTS):
            output = layer.model(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0, -1:]
            run.append(likeliest(layer.lm_head(output)[0]))
            inputs = torch.cat([inputs, join(run[-1]["top_ids"][:1], output)])
        runs.append(run)
    return runs


def draw_cases(spec, model):
    tokenizer, rng, mtp = build_tokenizer(), random.Random(0), spec["mtp"]

    def prompt(count, start=()):
        return lambda: {"prompt": [*start, *(rng.randrange(len(SPECIALS), VOCAB) for _ in range(count))]}

    def chat():
        messages = [
            {"role": "system", "content": "Answer in one line."},
            {"role": "user", "content": f"What comes after {rng.randrange(10000)}?"},
        ]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return {"messages": messages, "prompt": tokenizer.encode(text)}

    if spec in GROUPED.values():  # only their products differ from other models'
        return {f"len{n}": draw_case(model, prompt(n)) for n in (7, 70)}
    cases = {f"len{n}": draw_case(model, prompt(n)) for n in (1, 7, 50, 70, 300, 1300)[: 5 if mtp else 6]}
    trunk = cases["len300"]["prompt"]
    for name, offset in (("fork1", 1), ("fork2", 2)):  # all three part after exactly 200 tokens
        cases[name] = draw_case(model, prompt(30, [*trunk[:200], (trunk[200] + offset) % VOCAB]))
    if not mtp:  # chat prompts all end alike, so these models would give them one reply
        cases["chat"] = draw_case(model, chat)
    return cases


def write_expected(spec, out):
    weights = effective_weights(out, *spec["flags"][1:])
    mtp = spec["mtp"] and load_mtp(spec, weights)
    model = load(spec["config"], weights)
    cases = draw_cases(spec, model)
    for name in ("len7", "len70") if mtp and spec not in GROUPED.values() else ():
        cases[name]["drafts"] = propose(model, mtp, cases[name])
    (out / "expected.json").write_text(json.dumps(cases))


def target_tables(weights):
    embedding = weights["model.embed_tokens.weight"]
    return {"embed_tokens.weight": embedding, "lm_head.weight": weights.get("lm_head.weight", embedding)}


def dspark_weights(spec, drafter, target):
    """For a quiet target, the Markov head is that target without its layers, and the drafter's own layers
    add enough to spoil some drafts. Other drafters have tables that are not quite the target's."""
    generator, weights = torch.Generator().manual_seed(3), {}
    for name, shape in drafter.shapes().items():
        mean, std = distribution(name, shape[-1], {})
        weights[name] = mean + noise(shape, generator, std)
    tables = target_tables(target)
    if spec["target"] in PREDICTING:
        gain = target["model.norm.weight"]
        weights["markov_head.markov_w1.weight"] = torch.nn.functional.rms_norm(
            tables["embed_tokens.weight"], gain.shape, gain
        )
        weights["markov_head.markov_w2.weight"] = tables["lm_head.weight"]
        weights[f"{drafter.ends[-1]}.weight"] *= QUIET
    else:
        tables = {name: table.roll(1, 1) for name, table in tables.items()}
    weights |= {f"{name}.weight": tables[f"{name}.weight"] for name in spec["tables"]}
    return {name: tensor.bfloat16() for name, tensor in weights.items()}


def residual_streams(model, tokens, mixed):
    """Before the first layer, and after each. Kimi K3 has two: its running sum, and what a layer reads."""
    if isinstance(model, KimiK3):
        result = model(torch.tensor([tokens]))
        return [stream[0] for stream in (result.mixes if mixed else result.hidden_states)]
    streams = []
    modules = [model.model.embed_tokens, *model.model.layers]
    hooks = [
        m.register_forward_hook(lambda _, __, y: streams.append((y[0] if isinstance(y, tuple) else y)[0]))
        for m in modules
    ]
    model.model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return streams


def write_dspark(spec, folder, out):
    """expected.json has two of the target's cases, with the drafts after each of the first output tokens."""
    target, drafter = SPECS[spec["target"]], Drafter(spec["config"])
    weights = target_weights(folder)
    out.mkdir(parents=True, exist_ok=True)
    save_file(dspark_weights(spec, drafter, weights), out / "model.safetensors", metadata={"format": "pt"})
    (out / "config.json").write_text(json.dumps(spec["config"], indent=2))
    drafter.weights = target_tables(weights) | effective_weights(out)
    model, cases = load(target["config"], weights), json.loads((folder / "expected.json").read_text())
    cases = {label: cases[label] for label in ("len7", "len70")}
    for case in cases.values():
        tokens = case["prompt"] + case["output"]
        streams = residual_streams(model, tokens, mixed=not drafter.latent)
        runs = (
            drafter.propose([s[:n] for s in streams], tokens[n], DRAFTS)
            for n in range(len(case["prompt"]), len(case["prompt"]) + 9)
        )
        case["drafts"] = [list(map(likeliest, run)) for run in runs]
    (out / "expected.json").write_text(json.dumps(cases))


def quieten():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@torch.no_grad()
def write(out, target=None):
    """Writes the model that `out` is named after. A drafter needs the folder of its target."""
    quieten()
    if target:
        write_dspark(DSPARKS[out.name], target, out)
    else:
        write_checkpoint(SPECS[out.name], out)
        write_expected(SPECS[out.name], out)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        write(Path(sys.argv[1], name), name in DSPARKS and Path(sys.argv[1], DSPARKS[name]["target"]))
