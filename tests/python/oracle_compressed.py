"""The oracle's DeepSeek-V4 and V4.1 checkpoints, with the publisher's tensor names and formats. V4's answers
are transformers'. V4.1's, and all draft tokens, are those of deepseek_v4_reference.py.

As with the published ones, a DSpark drafter's checkpoint is its target's with further tensors."""

import json
import re

import oracle
import torch
from deepseek_v4_reference import DeepseekV4, e2m1_values, engram_primes, is_v41, markov_names, round_to_e2m1
from oracle_models import DRAFTS, DSPARKS, published_config
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

KEPT_IN_FP32 = r"hc_|attn_sink|\.ape$|gate\.bias"
STORED_IN_FP8 = r"(\.wq_[ab]|(attn|engram)\.wkv|\.wo_[ab]|\.w[123]|\.[eh]_proj|main_proj)\.weight$"
# What oracle.distribution calls the tensors that it treats apart.
USUAL_NAMES = {
    r"gate\.bias": "e_score_correction_bias",
    r"\.ape$": "compress_ape",
    r"attn_sink": "sinks",
    r"^(mtp\.\d+\.)?norm": "model.norm",
    r"engram\.[qk]_weight|compressor\.norm|\.k_norm": "norm",
    r"kv_norm": "q_norm",  # V4 normalises its queries again, so the rows set the spread of the scores
    r"q_norm": "norm",
    r"^head": "lm_head",
    r"^embed|engram\.embed": "embed_tokens",
    r"\.experts\.\d+\.w2": ".experts.down_proj",
}


def mixer_shapes(config, name, parts):
    count = config["hc_mult"]
    rows = count if parts == 1 else (2 + count) * count
    return {
        f"{name}_fn": (rows, count * config["hidden_size"]),
        f"{name}_base": (rows,),
        f"{name}_scale": (parts,),
    }


def compressor_shapes(config, module, ratio, width):
    rows = 2 * width if ratio == 4 else width
    shapes = {f"{module}.{name}.weight": (rows, config["hidden_size"]) for name in ["wkv", "wgate"][:ratio]}
    return (
        shapes
        | {f"{module}.norm.weight": (width,)}
        | ({} if is_v41(config) else {f"{module}.ape": (ratio, rows)})
    )


def layer_shapes(config, layer=None):
    """A drafter's layers have no number."""
    hidden, dim, rank, heads, index_dim = (
        config[key]
        for key in ("hidden_size", "head_dim", "q_lora_rank", "num_attention_heads", "index_head_dim")
    )
    groups, width = config["o_groups"] * config["o_lora_rank"], config["moe_intermediate_size"]
    experts = config["n_routed_experts"]
    experts = config.get("dspark_n_routed_experts", experts) if layer is None else experts
    modules = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "ffn.gate": (experts, hidden)}
    modules |= {"attn.wq_a": (rank, hidden), "attn.q_norm": (rank,), "attn.wq_b": (heads * dim, rank)}
    modules |= {"attn.wkv": (dim, hidden), "attn.kv_norm": (dim,)}
    modules |= {"attn.wo_a": (groups, heads * dim // config["o_groups"]), "attn.wo_b": (hidden, groups)}
    for mlp in ["shared_experts", *(f"experts.{e}" for e in range(experts))]:
        modules |= {f"ffn.{mlp}.w{i}": (hidden, width) if i == 2 else (width, hidden) for i in (1, 2, 3)}
    shapes = (
        mixer_shapes(config, "hc_attn", 3) | mixer_shapes(config, "hc_ffn", 3) | {"attn.attn_sink": (heads,)}
    )
    if layer is not None and layer < config.get("num_hash_layers", 0):
        shapes["ffn.gate.tid2eid"] = (config["vocab_size"], config["num_experts_per_tok"])
    else:
        shapes["ffn.gate.bias"] = (experts,)
    ratio = 0 if layer is None else config["compress_ratios"][layer]
    if layer in config["kv_source_layer_ids"] if is_v41(config) else ratio:
        shapes |= compressor_shapes(config, "attn.compressor", ratio, dim)
    if layer in config.get("kv_source_layer_ids", ()):
        modules |= {"attn.indexer.wk": (index_dim, dim), "attn.indexer.k_norm": (index_dim,)}
    if ratio == 4:
        shapes |= compressor_shapes(config, "attn.indexer.compressor", ratio, index_dim)
    if ratio == 4 or layer in config.get("index_source_layer_ids", ()):
        modules["attn.indexer.wq_b"] = (config["index_n_heads"] * index_dim, rank)
        modules["attn.indexer.weights_proj"] = (config["index_n_heads"], hidden)
    if layer in config.get("engram_layer_ids", ()):
        primes, count = engram_primes(config)[layer], config["hc_mult"]
        modules["engram.embed"] = (sum(primes), config["engram_head_dim"])
        modules["engram.wkv"] = ((count + 1) * hidden, len(primes) * config["engram_head_dim"])
        shapes |= {f"engram.{x}_weight": (count, hidden) for x in "qk"}
    return shapes | {f"{name}.weight": shape for name, shape in modules.items()}


def final_shapes(config):
    return {"norm.weight": (config["hidden_size"],)} | (
        {} if is_v41(config) else mixer_shapes(config, "hc_head", 1)
    )


def under(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def random_weights(config, shapes, seed, quiet):
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, shape in sorted(shapes.items()):
        if name.endswith("tid2eid"):  # some tokens name an expert twice
            weights[name] = torch.randint(config["n_routed_experts"], shape, generator=generator)
            continue
        usual = next((usual for pattern, usual in USUAL_NAMES.items() if re.search(pattern, name)), name)
        mean, std = oracle.distribution(usual, shape[-1], config)
        std *= oracle.QUIET if quiet and re.search(r"wo_b|\.w2", name) else 1
        weights[name] = (mean + oracle.noise(shape, generator, std)).float()
    return weights


def target_weights(config, quiet):
    table = (config["vocab_size"], config["hidden_size"])
    shapes = {"embed.weight": table, "head.weight": table} | final_shapes(config)
    for layer in range(config["num_hidden_layers"]):
        shapes |= under(f"layers.{layer}", layer_shapes(config, layer))
    return random_weights(config, shapes, 0, quiet)


def mtp_weights(config, target):
    """The layer passes on the embedding and a little of the streams, and so predicts its target."""
    hidden = config["hidden_size"]
    own = {"enorm.weight": (hidden,), "hnorm.weight": (hidden,), "h_proj.weight": (hidden, hidden)}
    weights = random_weights(
        config, under("mtp.0", layer_shapes(config) | final_shapes(config) | own), 1, True
    )
    weights["mtp.0.h_proj.weight"] *= oracle.QUIET
    weights["mtp.0.enorm.weight"] = 0.8 + 0.2 * weights["mtp.0.enorm.weight"]
    weights["mtp.0.norm.weight"] = target["norm.weight"] + 0.05 * weights["mtp.0.norm.weight"]
    return weights | {"mtp.0.e_proj.weight": torch.eye(hidden)}


def dspark_weights(config, target, stages, predicts):
    """One that `predicts` has a Markov head that is its target without the layers."""
    hidden, rank, last = config["hidden_size"], config["dspark_markov_rank"], f"mtp.{stages - 1}"
    first = {"main_proj.weight": (hidden, hidden * len(config["dspark_target_layer_ids"]))}
    shapes = under("mtp.0", first | {"main_norm.weight": (hidden,)})
    for stage in range(stages):
        shapes |= under(f"mtp.{stage}", layer_shapes(config))
    embed, head = (f"{last}.markov_head.{name}.weight" for name in markov_names(config))
    shapes |= under(last, final_shapes(config) | {"confidence_head.proj.weight": (1, hidden + rank)})
    weights = random_weights(
        config, shapes | dict.fromkeys([embed, head], (config["vocab_size"], rank)), 3, False
    )
    if predicts:
        weights[embed] = torch.nn.functional.rms_norm(
            target["embed.weight"], (hidden,), target["norm.weight"]
        )
        weights[head] = target["head.weight"].clone()
        weights[f"{last}.norm.weight"] *= oracle.QUIET
    return weights


def spread(scales, block, shape):
    return (
        scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
    )


def block_of(name, quantization_config):
    """The elements under one scale, or None for a tensor that has no scales."""
    if re.search(r"engram\.embed\.weight" + (r"|\.experts\..*weight" if quantization_config else ""), name):
        return 1, 32
    return (
        quantization_config["weight_block_size"]
        if quantization_config and re.search(STORED_IN_FP8, name)
        else None
    )


def as_stored(weights, quantization_config):
    stored = {}
    for name, tensor in weights.items():
        if not (block := block_of(name, quantization_config)):
            stored[name] = tensor if re.search(f"{KEPT_IN_FP32}|tid2eid", name) else tensor.bfloat16()
            continue
        in_fp4 = ".experts." in name
        largest = torch.nn.functional.max_pool2d(tensor.abs()[None], block, ceil_mode=True)[0].clamp(min=1e-4)
        scales = (largest / (6 if in_fp4 else 448)).log2().ceil().exp2()
        scaled = tensor / spread(scales, block, tensor.shape)
        stored[name.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
        if in_fp4:
            codes = round_to_e2m1(scaled)
            stored[name] = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
        else:
            stored[name] = scaled.to(torch.float8_e4m3fn)
    return stored


def read(folder):
    """The text model's config, and its weights with the narrow ones multiplied out."""
    config, weights = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    for name, tensor in list(weights.items()):
        if block := block_of(name, config.get("quantization_config")):
            if tensor.dtype == torch.int8:
                tensor = e2m1_values(torch.stack([tensor & 15, tensor >> 4 & 15], -1).flatten(1))
            weights[name] = tensor.float() * spread(
                weights.pop(name.removesuffix("weight") + "scale"), block, tensor.shape
            )
    return config.get("text_config", config), {
        n: t.float() if t.is_floating_point() else t for n, t in weights.items()
    }


def reference(folder):
    return DeepseekV4(*read(folder), Tokenizer.from_file(str(folder / "tokenizer.json")))


def save(spec, weights, out):
    config = published_config(spec)
    if spec["wrapper"]:  # which has the quantization_config
        config["text_config"] = dict(config["text_config"])
        config["quantization_config"] = config["text_config"].pop("quantization_config", None)
        weights = weights | {"vision.patch_embed.proj.weight": torch.zeros(4, 4)}
    out.mkdir(parents=True, exist_ok=True)
    save_file(as_stored(weights, config.get("quantization_config")), out / "model.safetensors")
    architecture = "DeepseekV41ForCausalLM" if spec["wrapper"] else "DeepseekV4ForCausalLM"
    (out / "config.json").write_text(json.dumps({"architectures": [architecture]} | config, indent=2))
    oracle.build_tokenizer().save_pretrained(out)


def add_drafts(model, propose, case, runs):
    """The drafts after each of the first output tokens."""
    tokens, first = case["prompt"] + case["output"], len(case["prompt"])
    streams = model(torch.tensor([tokens])).streams
    case["drafts"] = [
        list(map(oracle.likeliest, propose(tokens[: n + 1], [s[:n] for s in streams], DRAFTS)))
        for n in range(first, first + runs)
    ]


def write_target(spec, out):
    weights = target_weights(spec["config"], quiet=spec["mtp"])
    save(spec, weights | (mtp_weights(spec["config"], weights) if spec["mtp"] else {}), out)
    own = model = reference(out)
    if not own.v41:
        model = oracle.load(own.config, {n: t for n, t in own.weights.items() if not n.startswith("mtp.")})
    cases = oracle.draw_cases(spec, model)
    for label in ("len7", "len70") if spec["mtp"] else ():
        add_drafts(own, own.mtp_drafts, cases[label], 6)
    return cases


def write_dspark(spec, folder, out):
    target = oracle.SPECS[spec["target"]]
    config, weights = target["config"] | spec["config"], target_weights(target["config"], quiet=target["mtp"])
    save(target | {"config": config}, weights | dspark_weights(config, weights, 2, target["mtp"]), out)
    model, cases = reference(out), json.loads((folder / "expected.json").read_text())
    for label in ("len7", "len70"):
        add_drafts(model, model.dspark_drafts, cases[label], 9)
    return cases


@torch.no_grad()
def write(out, target=None):
    """As oracle.write."""
    oracle.quieten()
    cases = (
        write_dspark(DSPARKS[out.name], target, out) if target else write_target(oracle.SPECS[out.name], out)
    )
    (out / "expected.json").write_text(json.dumps(cases))
