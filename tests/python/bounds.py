"""How far each model's bf16 and FP8 runs may be from the reference, in the measures of layerwise.py."""

# The relative error of a block's output for one token, at about twice the worst that has been seen: on the
# CPU, on a GPU, and on a GPU with an FP8 cache. The CPU's activations are fp32, so its errors come from the
# few cache elements that round the other way, and from narrow weights that it widens to bf16.
ERRORS = {
    "llama": (0.002, 0.022, 0.13),
    "qwen2": (0.002, 0.022, 0.13),
    "qwen2-odd": (0.002, 0.032, 0.13),
    "qwen2-windows": (0.002, 0.025, 0.13),
    "qwen3": (0.002, 0.028, 0.13),
    "qwen3-windows": (0.003, 0.028, 0.14),
    "qwen3-to-int8": (0.006, 0.025, 0.13),
    "youtu": (0.002, 0.034, 0.085),
    "deepseek_v2": (0.002, 0.022, 0.085),
    "deepseek_v2-40-heads": (0.002, 0.028, 0.085),
    "deepseek_v3": (0.002, 0.022, 0.085),
    "deepseek_v3-packed": (0.01, 0.035, 0.085),
    "deepseek_v3-fp8-to-int8": (0.01, 0.034, 0.085),
    "deepseek_v32": (0.002, 0.026, 0.065),
    "deepseek_v32-fp8": (0.01, 0.24, 0.25),  # its activations are FP8 in large steps
    "glm4_moe_lite": (0.002, 0.03, 0.08),
    "glm4_moe_lite-to-fp8": (0.002, 0.15, 0.17),  # likewise
    "glm_moe_dsa": (0.002, 0.026, 0.085),
    "glm4_moe": (0.002, 0.03, 0.13),
    "glm5_next": (0.002, 0.03, 0.1),
    "minicpm3": (0.002, 0.03, 0.1),
    "kimi_k31": (0.002, 0.03, 0.12),
    # V4's rows are narrow by default, and its activations FP8 in large steps. These roundings alone give the
    # reference 0.14 to 0.22 over twelve prompts, and 0.04 to 0.06 with bf16 activations (gpu_rounding.py).
    "deepseek_v4": (0.04, 0.3, 0.3),
    "deepseek_v41": (0.04, 0.1, 0.1),
    "compressed-mtp": (0.04, 0.3, 0.3),  # a V4: 0.13 to 0.17
    "hy_v4": (0.002, 0.03, 0.1),
    "kimi_k2-20-heads": (0.002, 0.012, 0.085),
    "kimi_k25": (0.002, 0.03, 0.085),
    "kimi_k3": (0.002, 0.03, 0.12),
    "kimi_k3-real-heads": (0.002, 0.024, 0.085),
    "kimi_linear": (0.002, 0.02, 0.085),
    "kimi_linear-odd": (0.002, 0.022, 0.085),
    "mtp-to-int4": (0.006, 0.038, 0.085),
    "dense-mtp": (0.002, 0.03, 0.1),
    "sparse-mtp": (0.002, 0.03, 0.08),
    "pooled-mtp": (0.002, 0.03, 0.1),
    "gqa-mtp": (0.002, 0.03, 0.13),
    "hybrid-mtp": (0.002, 0.02, 0.09),
}
# On a GPU, bf16 tips some elements of an indexer's 4-bit queries and keys to the next code. That alone gives
# the reference 0.31 to 0.51 over twelve prompts (gpu_rounding.py).
POSITION_REGRETS = {"deepseek_v41": 0.9}
# The CPU's bounds hold in this environment. Without it the CPU may multiply in bf16, and has a GPU's bounds.
WIDE_CPU = {"LATENS_WIDE_CPU": "1"}
CPU_FP8_CACHE = 0.04  # one element that rounds the other way can move an output by 0.02
CONVERTED = {
    "cpu": {"fp8": 0.01, "int8": 0.01, "int4": 0.01},
    "cuda": {"fp8": 0.3, "int8": 0.038, "int4": 0.038},
}
FLOAT32 = {"error": 1e-4, "gain": 1e-5, "position regret": 1e-4, "expert regret": 1e-4, "logprob": 1e-3}


def derive(error, device):
    """Routers and heads see one rounding of their input, whatever the model."""
    own = {"error": error, "gain": min(error / 10, 0.008), "position regret": 4 * error}
    return own | (
        {"expert regret": 1e-3, "logprob": 2e-3}
        if device == "cpu"
        else {"expert regret": 0.03, "logprob": 0.06}
    )


def bounds_of(name, device, cache, quantization="none"):
    """`quantization` is a conversion beyond what the model's own entry asks for."""
    on_cpu, on_gpu, with_fp8_cache = ERRORS[name]
    errors = (on_cpu, CPU_FP8_CACHE) if device == "cpu" else (on_gpu, with_fp8_cache)
    bounds = derive(max(errors[cache != "auto"], CONVERTED[device].get(quantization, 0)), device)
    if device != "cpu":
        bounds["position regret"] = max(bounds["position regret"], POSITION_REGRETS.get(name, 0))
    return bounds
