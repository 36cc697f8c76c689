"""Tiny checkpoints in the published weight formats. `layers` names each layer's packer in oracle_formats.py
and its arguments, and `experts` another for the routed experts."""

from oracle_models import ONE_LAYER, PLAIN_ROPE, SMALL_MOE, model, packing

# Two tensor-parallel ranks cut the experts' 384 columns inside a group of 128, and three cut o_proj's at 144.
SHAPE = (
    SMALL_MOE | PLAIN_ROPE | dict(q_lora_rank=128, kv_lora_rank=128, v_head_dim=48, moe_intermediate_size=384)
)
SHAPE |= dict(first_k_dense_replace=0, n_routed_experts=3, num_experts_per_tok=2)
LEFT_WIDE = "model.layers.0.self_attn.q_a_proj"


def stored(settings, *layers, experts=None, own_file=False, mtp=None, **fields):
    """With `own_file`, the settings go into hf_quant_config.json."""
    counts = dict(num_hidden_layers=len(layers) - bool(mtp), num_nextn_predict_layers=int(bool(mtp)))
    spec = model("deepseek_v3", SHAPE, counts, mtp=mtp, **fields)
    return spec | dict(settings=settings, layers=layers, experts=experts, own_file=own_file)


def compressed(*layers):
    """A group for each layer, which is given as its format and its weights' fields."""
    inputs = dict(num_bits=8, type="float", strategy="tensor")
    groups = [
        dict(targets=[rf"re:model\.layers\.{i}\."], format=name, weights=weights)
        | ({} if "pack" in name else dict(input_activations=inputs))
        for i, (name, weights) in enumerate(layers)
    ]
    settings = packing(
        *groups, format="mixed-precision", ignore=["lm_head", LEFT_WIDE], kv_cache_scheme=inputs
    )
    return stored(settings, *(("compressed_tensors", group) for group in groups))


def integers(bits, group=None, **more):
    return dict(num_bits=bits, type="int", strategy="group" if group else "channel", group_size=group) | more


def floats(bits, strategy, **more):
    return dict(num_bits=bits, type="float", strategy=strategy) | more


MODELOPT_ALGORITHMS = ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "W4A16_NVFP4"]
MXFP4 = dict(dtype="fp4", qscheme="per_group", group_size=32, scale_format="e8m0")
GPTQ = dict(quant_method="gptq", bits=4, group_size=128, sym=True, desc_act=False)
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", modules_to_not_convert=[LEFT_WIDE])

FORMATS = {
    "compressed-integers": compressed(
        ("pack-quantized", integers(4, 128, symmetric=False)),
        ("pack-quantized", integers(8)),  # W8A16
        ("int-quantized", integers(8)),  # W8A8
        ("int-quantized", integers(4, 128)),  # W4A8
    ),
    "compressed-floats": compressed(
        ("nvfp4-pack-quantized", floats(4, "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn")),
        ("mxfp8-quantized", floats(8, "group", group_size=32, scale_dtype="torch.uint8")),
        ("float-quantized", floats(8, "tensor")),
        ("float-quantized", floats(8, "channel")),
        ("float-quantized", floats(8, "block", block_structure=[128, 128])),
    ),
    "modelopt-nvfp4": stored(
        dict(
            quantization=dict(
                quant_algo="NVFP4", group_size=16, exclude_modules=["lm_head", "*0.self_attn.q_a*"]
            )
        ),
        *2 * [("modelopt", "NVFP4")],
        own_file=True,
        mtp=ONE_LAYER,
    ),
    "modelopt-mixed": stored(
        dict(
            quant_method="modelopt",
            quant_algo="MIXED_PRECISION",
            ignore=[LEFT_WIDE],
            quantized_layers={
                f"model.layers.{i}": dict(quant_algo=a) for i, a in enumerate(MODELOPT_ALGORITHMS)
            },
        ),
        *(("modelopt", algorithm) for algorithm in MODELOPT_ALGORITHMS),
    ),
    "awq": stored(
        dict(quant_method="awq", bits=4, group_size=128, version="gemm", modules_to_not_convert=[LEFT_WIDE]),
        *2 * [("awq", 128)],
        torch_dtype="float16",
        mtp=ONE_LAYER,
    ),
    "gptq": stored(
        GPTQ
        | dict(
            dynamic={
                f"-:{LEFT_WIDE}": {},
                r"+:.*layers\.1\.": dict(sym=False, group_size=32),
                r".*layers\.2\.": dict(bits=8, group_size=-1),
            }
        ),
        ("gptq", 4, 128, True),
        ("gptq", 4, 32, False),
        ("gptq", 8, -1, True),
        torch_dtype="float16",
    ),
    "quark": stored(
        dict(quant_method="quark", global_quant_config=dict(weight=MXFP4), exclude=["lm_head", LEFT_WIDE]),
        ("quark",),
    ),
    "w4afp8": stored(
        FP8 | dict(quant_method="w4afp8"), ("fp8_blocks", 128, "weight_scale_inv"), experts=("w4afp8",)
    ),
    "fp8-with-fp4-experts": stored(
        FP8 | dict(weight_block_size=[32, 32], scale_fmt="ue8m0", expert_dtype="fp4"),
        ("fp8_blocks", 32, "scale"),
        experts=("deepseek_fp4",),
    ),
}
