"""Grouped weights for the oracle: packed and unpacked by the compressed-tensors package, and rounded as
docs/quantization.md says that --quantization does. Only packed models need that package."""

import re

import torch

# Kimi K3's config does not exempt the last two, but its checkpoint does.
NOT_LINEAR = r"embed_tokens|\.gate\.weight$|\.hc_|_res_proj|routed_expert_"
AT_LEAST_INT8 = r"head|embed_tokens|\.[kv]_proj|_a_proj|indexer\.wk|routed_expert_"
NEVER_CONVERTED = r"\.gate\.weight$|\.hc_|kv_b_proj|weights_proj|eh_proj|_res_proj"


def packed_modules(names, quantization_config):
    """Each module that the config packs, with its scheme and its compressor."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import is_match

    config, linear = QuantizationConfig.model_validate(quantization_config), torch.nn.Linear(1, 1)
    for module in names:
        for scheme in config.config_groups.values():
            if is_match(module, linear, scheme.targets, config.ignore):
                yield module, scheme, BaseCompressor.get_value_from_registry(scheme.format or config.format)
                break


def pack(weights, quantization_config):
    """Replaces the matrices that the config targets by their packed tensors."""
    from compressed_tensors.quantization.utils import calculate_qparams

    linear = [n for n, t in weights.items() if t.ndim == 2 and not re.search(NOT_LINEAR, n)]
    modules = [name.removesuffix(".weight") for name in linear]
    for module, scheme, compressor in packed_modules(modules, quantization_config):
        matrix = weights.pop(f"{module}.weight")
        groups = matrix.unflatten(1, (-1, scheme.weights.group_size or matrix.shape[1]))
        scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        tensors = compressor.compress({"weight": matrix, "weight_scale": scale}, scheme)
        weights |= {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def unpack(weights, quantization_config):
    """The reverse. Integer codes are multiplied out in fp32, where the product is exact."""
    modules = [name.removesuffix(".weight_packed") for name in weights if name.endswith("_packed")]
    for module, scheme, compressor in packed_modules(modules, quantization_config):
        tensors = {
            name: weights.pop(f"{module}.{name}") for name in compressor.compression_param_names(scheme)
        }
        if tensors["weight_scale"].is_floating_point():
            tensors["weight_scale"] = tensors["weight_scale"].float()
        weights[f"{module}.weight"] = compressor.decompress(tensors, scheme)["weight"]


def round_to_int8(matrix):
    groups = matrix.unflatten(1, (-1, next(size for size in (128, 64, 32) if matrix.shape[1] % size == 0)))
    least = groups.abs().amax(-1, keepdim=True) / 127
    scale = least.bfloat16()
    scale = torch.where(scale < least, scale.nextafter(2 * scale), scale).float()
    return ((groups * (1 / scale)).round() * scale).flatten(1)


def round_to_int4(matrix):
    groups = matrix.unflatten(1, (-1, 32))
    high, low = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    inverse = torch.tensor(4096.0) / torch.where(high > -low, high, low)
    x = (groups * inverse).int()[..., None]
    targets = torch.arange(-7 * 2048, -9 * 2048, -512, dtype=torch.int32)
    codes = ((x * targets + (1 << 22)) >> 23).clamp(-8, 7)
    products, squares = (x * codes).sum(-2).float(), (codes * codes).sum(-2).float()
    best = (products / squares * products).argmax(-1, keepdim=True)
    scale = ((products / squares).gather(-1, best) / inverse).bfloat16().float()
    return ((groups * (1 / scale)).round().clamp(-8, 7) * scale).flatten(1)


def is_bottleneck(name, weights):
    """None of KDA's matrices is, nor the latent's in MLA without a query rank."""
    module = name.rpartition("self_attn.")[0] + "self_attn."
    if f"{module}A_log" in weights or ("kv_a_proj" in name and f"{module}q_a_proj.weight" not in weights):
        return False
    return re.search(AT_LEAST_INT8, name)


def convert(weights, quantization, tied):
    """Gives the matrices the values that they have under --quantization int8 or int4."""
    for name, matrix in weights.items():
        if matrix.ndim != 2 or re.search(NEVER_CONVERTED, name):
            continue
        widths = matrix.shape if re.search(r"mlp\.|_moe\.", name) else matrix.shape[1:]
        if any(width % 32 for width in widths) or ("embed_tokens" in name and not tied):
            continue
        in_int8 = quantization == "int8" or is_bottleneck(name, weights)
        weights[name] = (round_to_int8 if in_int8 else round_to_int4)(matrix.float())
