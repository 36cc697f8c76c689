"""The configs of the serving benchmark: published dimensions and weight formats.

A "-rank" shape is what one of eight tensor-parallel ranks holds, cut to the layers that fit one GPU.
"""

from typing import NamedTuple

from harness import Json


class Shape(NamedTuple):
    config: Json
    flags: tuple[str, ...] = ()  # of the server
    only_dummy: bool = False  # random_checkpoint.py does not know its tensors


def yarn(factor: float, mscale: float) -> Json:
    ramp = {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
    return {"type": "yarn", "factor": factor, "mscale": mscale, "mscale_all_dim": mscale} | ramp


def packed_experts(name: str, kind: str) -> Json:
    weights = {"num_bits": 4, "type": kind, "strategy": "group", "group_size": 32, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.[a-z_]*_proj.*"],
    }


def hybrid(layers: int, heads: int, **settings: object) -> Json:
    """Every fourth layer, and the last, is MLA. The config counts from 1."""
    full = sorted({*range(4, layers, 4), layers})
    recurrent = [layer for layer in range(1, layers) if layer not in full]
    kda = {"num_heads": heads, "head_dim": 128, "short_conv_kernel_size": 4} | settings
    return {
        "num_hidden_layers": layers,
        "linear_attn_config": kda | {"full_attn_layers": full, "kda_layers": recurrent},
    }


FP8: Json = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
FP8_CACHE = ("--kv-cache-dtype", "fp8_ds_mla")

MLA: Json = dict(
    bos_token_id=0, eos_token_id=1, torch_dtype="bfloat16", hidden_act="silu", tie_word_embeddings=False,
    kv_lora_rank=512, q_lora_rank=None, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    rms_norm_eps=1e-6, rope_theta=10000, max_position_embeddings=163840, first_k_dense_replace=1,
    moe_layer_freq=1, topk_group=1, num_nextn_predict_layers=0,
)  # fmt: skip
DEEPSEEK: Json = MLA | dict(
    n_group=1, n_shared_experts=1, norm_topk_prob=True, scoring_func="sigmoid", topk_method="noaux_tc"
)
RANK: Json = DEEPSEEK | dict(
    hidden_size=7168, intermediate_size=2304, moe_intermediate_size=256, num_hidden_layers=30,
    q_lora_rank=1536, num_experts_per_tok=8, n_routed_experts=256, routed_scaling_factor=2.5,
)  # fmt: skip
SPARSE: Json = dict(index_head_dim=128, index_topk=2048, first_k_dense_replace=3)
GLM: Json = dict(qk_nope_head_dim=192, v_head_dim=256, rms_norm_eps=1e-5)
KIMI: Json = MLA | dict(
    model_type="kimi_linear", architectures=["KimiLinearForCausalLM"], rms_norm_eps=1e-5, mla_use_nope=True,
    max_position_embeddings=1048576, moe_renormalize=True, moe_router_activation_func="sigmoid",
    num_expert_group=1, use_grouped_topk=True,
)  # fmt: skip
V4_RANK: Json = dict(
    bos_token_id=0, eos_token_id=1, torch_dtype="bfloat16", vocab_size=16160, head_dim=512, o_groups=1,
    num_attention_heads=8, num_key_value_heads=1, qk_rope_head_dim=64, o_lora_rank=1024, sliding_window=128,
    index_head_dim=128, index_topk=512, num_experts_per_tok=6, n_shared_experts=1,
    rope_scaling=dict(type="yarn", factor=16, original_max_position_embeddings=65536),
)  # fmt: skip
GLM53_LAYERS = ["deepseek_sparse_attention" if i % 4 == 3 else "linear_attention" for i in range(45)]
GLM53_IN_BF16 = [f"model.layers.{i}.self_attn" for i in range(45) if i % 4 != 3]

SHAPES = {
    "v2-lite": Shape(DEEPSEEK | dict(
        model_type="deepseek_v2", architectures=["DeepseekV2ForCausalLM"], vocab_size=102400,
        hidden_size=2048, intermediate_size=10944, num_hidden_layers=27, num_attention_heads=16,
        moe_intermediate_size=1408, n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6,
        norm_topk_prob=False, scoring_func="softmax", topk_method="greedy", routed_scaling_factor=1.0,
        rope_scaling=yarn(40, 0.707),
    )),
    "v32-rank": Shape(RANK | SPARSE | dict(
        model_type="deepseek_v32", architectures=["DeepseekV32ForCausalLM"], vocab_size=16384,
        num_attention_heads=16, index_n_heads=64, n_group=8, topk_group=4, rope_scaling=yarn(40, 1.0),
        quantization_config=FP8 | {"scale_fmt": "ue8m0"},
    ), FP8_CACHE),
    "k2-rank": Shape(RANK | dict(
        model_type="deepseek_v3", architectures=["DeepseekV3ForCausalLM"], vocab_size=20480,
        num_attention_heads=8, n_routed_experts=384, routed_scaling_factor=2.827, rms_norm_eps=1e-5,
        max_position_embeddings=262144, rope_theta=50000.0, rope_scaling=yarn(64, 1.0),
        quantization_config=packed_experts("pack-quantized", "int"),
    )),
    "glm52-rank": Shape(RANK | SPARSE | GLM | dict(
        model_type="glm_moe_dsa", architectures=["GlmMoeDsaForCausalLM"], vocab_size=19360,
        hidden_size=6144, intermediate_size=1536, q_lora_rank=2048, num_attention_heads=8, index_n_heads=32,
        indexer_types=["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(30)],
        rope_interleave=True, indexer_rope_interleave=True, rope_theta=8000000,
        max_position_embeddings=1048576, quantization_config=FP8,
    ), FP8_CACHE),
    "k3-rank": Shape(KIMI | hybrid(16, 12, use_full_rank_gate=True, gate_lower_bound=-5.0) | dict(
        vocab_size=20480, hidden_size=7168, intermediate_size=4224, q_lora_rank=1536, num_attention_heads=12,
        mla_use_output_gate=True, attn_res_block_size=12, hidden_act="situ", activation_situ_beta=4.0,
        activation_situ_linear_beta=25.0, moe_intermediate_size=384, routed_expert_hidden_size=3584,
        latent_moe_use_norm=True, num_experts=896, num_experts_per_token=16, num_shared_experts=2,
        routed_scaling_factor=1.0, quantization_config=packed_experts("mxfp4-pack-quantized", "float"),
    )),
    "v4-rank": Shape(V4_RANK | dict(
        model_type="deepseek_v4", hidden_size=4096, num_hidden_layers=43, q_lora_rank=1024, index_n_heads=64,
        compress_ratios=[0, 0, *20 * [4, 128], 4], n_routed_experts=256, moe_intermediate_size=256,
        expert_dtype="fp4", quantization_config=FP8 | {"scale_fmt": "ue8m0"},
    ), only_dummy=True),
    # The rank with the widest part of the experts. Its Engram tables have a hundredth of their rows.
    "v41-rank": Shape(V4_RANK | dict(
        model_type="deepseek_v41_text", hidden_size=5120, num_hidden_layers=40, q_lora_rank=1280,
        index_n_heads=32, compress_ratios=[0, 0, *18 * [2], *20 * [1]], kv_source_layer_ids=[2, 8, 14, 20],
        index_source_layer_ids=[2, 8, 14, 20, 24, 28, 32, 36], candidate_source_layer_id=20,
        candidate_topk_blocks=2048, candidate_block_size=8, n_routed_experts=384, moe_intermediate_size=320,
        engram_layer_ids=[1, 14], engram_max_ngram_size=4, engram_n_heads=1, engram_head_dim=256,
        engram_vocab_size=160000, engram_num_embeddings=[480029, 480113], engram_pad_token_id=2,
        engram_compressed_vocab_size=12386,
        quantization_config=FP8 | dict(scale_fmt="ue8m0", weight_block_size=[32, 32], expert_dtype="fp4"),
    ), only_dummy=True),
    "glm53-rank": Shape(RANK | SPARSE | GLM | dict(
        model_type="glm5_next_text", vocab_size=19360, hidden_size=4096, intermediate_size=1536,
        num_hidden_layers=45, num_attention_heads=8, n_routed_experts=288, qk_nope_head_dim=256,
        qk_rope_head_dim=0, mla_use_nope=True, index_n_heads=32, index_kpool=4, swiglu_limit=10.0,
        max_position_embeddings=1048576, layer_types=GLM53_LAYERS,
        linear_attn_config=dict(num_heads=8, head_dim=128, short_conv_kernel_size=4, gate_lower_bound=-5.0),
        quantization_config=FP8 | {"modules_to_not_convert": GLM53_IN_BF16},
    ), only_dummy=True),
    # In bf16 its 48 billion weights would not fit one GPU.
    "kimi-linear": Shape(KIMI | hybrid(27, 32) | dict(
        vocab_size=163840, hidden_size=2304, intermediate_size=9216, num_attention_heads=32,
        moe_intermediate_size=1024, num_experts=256, num_experts_per_token=8, num_shared_experts=1,
        routed_scaling_factor=2.446, quantization_config=FP8,
    )),
    "glm-flash": Shape(DEEPSEEK | GLM | dict(
        model_type="glm4_moe_lite", architectures=["Glm4MoeLiteForCausalLM"], vocab_size=154880,
        hidden_size=2048, intermediate_size=10240, num_hidden_layers=47, num_attention_heads=20,
        q_lora_rank=768, moe_intermediate_size=1536, n_routed_experts=64, num_experts_per_tok=4,
        routed_scaling_factor=1.8, rope_theta=1000000, max_position_embeddings=202752,
    )),
}  # fmt: skip


def config_of(shape: str, overrides: Json) -> Json:
    config = SHAPES[shape].config | overrides
    config = {"num_key_value_heads": config["num_attention_heads"]} | config
    if not config["model_type"].endswith("_text"):
        return config
    wrapper = {"model_type": config["model_type"].removesuffix("_text"), "text_config": config}
    return wrapper | {"quantization_config": config.pop("quantization_config")}
