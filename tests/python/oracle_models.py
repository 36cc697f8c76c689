"""The configs of the oracle's checkpoints. They keep the quirks of real ones: head_dim and KV heads
mean nothing under MLA, and some sigmoid routers do not say so."""

VOCAB, STEPS, TOP = 512, 24, 5


def yarn(mscale, all_dims):
    scaling = dict(type="yarn", factor=40, original_max_position_embeddings=4096, beta_fast=32, beta_slow=1)
    scaling |= dict(mscale=mscale, mscale_all_dim=all_dims)
    return dict(rope_theta=10000, rope_scaling=scaling, max_position_embeddings=163840)


def heads(count, kv_count=None):
    return dict(num_attention_heads=count, num_key_value_heads=kv_count or count)


def model(model_type, *parts, shards=1, flags=(), mtp=None, wrapper=None, **fields):
    """`wrapper` is the model_type of a multimodal model of which this is the language model."""
    config = BASE | dict(model_type=model_type)
    for part in (*parts, fields):
        config |= part
    return dict(config=config, shards=shards, flags=flags, mtp=mtp, wrapper=wrapper)


def published_config(spec):
    if not spec["wrapper"]:
        return spec["config"]
    return dict(model_type=spec["wrapper"], text_config=spec["config"], vision_config=dict(patch_size=14))


BASE = dict(vocab_size=VOCAB, hidden_size=256, intermediate_size=512, num_hidden_layers=3, hidden_act="silu")
BASE |= dict(
    rms_norm_eps=1e-6, tie_word_embeddings=False, torch_dtype="bfloat16", max_position_embeddings=8192
)
BASE |= dict(bos_token_id=0, eos_token_id=1, pad_token_id=None)

MLA = heads(8) | dict(
    q_lora_rank=128, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128
)
NARROW_MLA = dict(q_lora_rank=96, kv_lora_rank=256, qk_nope_head_dim=64, qk_rope_head_dim=32, v_head_dim=64)
ODD_WIDTHS = dict(hidden_size=200, intermediate_size=330, moe_intermediate_size=72, vocab_size=VOCAB + 3)

MOE = dict(
    n_routed_experts=8, num_experts_per_tok=3, n_shared_experts=1, moe_intermediate_size=128, n_group=1
)
MOE |= dict(topk_group=1, first_k_dense_replace=1, norm_topk_prob=True, routed_scaling_factor=2.5)
MOE |= dict(topk_method="noaux_tc")
GROUPS = dict(n_routed_experts=16, num_experts_per_tok=4, n_group=4, topk_group=2)
SOFTMAX = dict(scoring_func="softmax", topk_method="greedy", norm_topk_prob=False, n_shared_experts=2)
SIGMOID = dict(scoring_func="sigmoid", num_nextn_predict_layers=0)

KIMI = dict(num_hidden_layers=4, head_dim=32, q_lora_rank=None, mla_use_nope=True, rms_norm_eps=1e-5)
KIMI |= dict(model_max_length=8192, first_k_dense_replace=1, moe_intermediate_size=128, num_experts=8)
KIMI |= dict(
    num_experts_per_token=3, num_shared_experts=1, num_expert_group=1, topk_group=1, moe_renormalize=True
)
KIMI |= dict(moe_router_activation_func="sigmoid", routed_scaling_factor=2.446)


def kda(layers, count, dim, taps, depth=4):
    full = [layer for layer in range(1, depth + 1) if layer not in layers]
    linear = dict(kda_layers=layers, full_attn_layers=full, num_heads=count, head_dim=dim)
    return dict(linear_attn_config=linear | dict(short_conv_kernel_size=taps))


LLAMA3 = dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA3 |= dict(original_max_position_embeddings=256)
QWEN_YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=2048, rope_theta=1e6)
PLAIN_ROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=1600000))
WINDOWS = dict(use_sliding_window=True, hidden_size=128, intermediate_size=256, rope_theta=1e6)

DSA = dict(index_topk=64, index_n_heads=32, index_head_dim=128, num_nextn_predict_layers=0)
SHARED_DSA = DSA | heads(4) | dict(num_hidden_layers=4, indexer_types=["full", "shared", "full", "shared"])
SHARED_DSA |= dict(mlp_layer_types=["dense", "sparse", "sparse", "sparse"], rms_norm_eps=1e-5)
SHARED_DSA |= dict(qk_nope_head_dim=192, v_head_dim=256)
HY_V4 = dict(
    num_key_value_heads=2, layer_types=4 * ["deepseek_sparse_attention"], routed_scaling_factor=2.827
)
HY_V4 |= dict(gated_mla=True, gating_type="elementwise", learnable_sink=True, enable_ihc=True, hc_mult=4)
HY_V4 |= dict(hc_magnitude=2.0, hc_eps=1e-6, swiglu_limit=1.0)  # the real limit, 10, would never bite here
FP8 = dict(activation_scheme="dynamic", fmt="e4m3", quant_method="fp8", weight_block_size=[128, 128])


def packing_group(*targets, mxfp4=False, **weights):
    usual = dict(num_bits=4, type="int", symmetric=True, strategy="group", group_size=32)
    group = dict(targets=list(targets) or ["Linear"], weights=usual | weights)
    if mxfp4:
        group["format"] = "mxfp4-pack-quantized"
        group["weights"] |= dict(type="float", scale_dtype="torch.uint8")
    return group


def packing(*groups, **fields):
    """The quantization_config of a compressed-tensors checkpoint."""
    config = dict(
        quant_method="compressed-tensors", format="pack-quantized", quantization_status="compressed"
    )
    return config | dict(config_groups={f"group_{i}": group for i, group in enumerate(groups)}) | fields


def packed_experts(**form):
    """As Kimi K2.5 and K3 have it."""
    ignored = ["self_attn.*", "shared_experts.*", r"mlp\.(gate|up|gate_up|down)_proj.*", "lm_head.*"]
    return dict(quantization_config=packing(packing_group(**form), ignore=[f"re:.*{x}" for x in ignored]))


def k3_kda(*sizes):
    linear = kda(*sizes)["linear_attn_config"]
    return dict(linear_attn_config=linear | dict(use_full_rank_gate=True, gate_lower_bound=-5.0))


# The real bounds of the activation, 4 and 25, would hardly bite here.
K3 = KIMI | dict(hidden_act="situ", activation_situ_beta=1.5, activation_situ_linear_beta=3.0)
K3 |= dict(attn_res_block_size=2, mla_use_output_gate=True, q_lora_rank=64, num_shared_experts=2)
K3 |= dict(routed_expert_hidden_size=96, latent_moe_use_norm=True, routed_scaling_factor=1.0)
K3 |= dict(model_max_length=None, max_position_embeddings=1048576)
SLIM_MLA = heads(8) | dict(kv_lora_rank=64, qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=16)

LONGROPE = dict(type="longrope", factor=1.0, original_max_position_embeddings=8192)
LONGROPE |= dict.fromkeys(["short_factor", "long_factor"], [1 + i * i / 15 for i in range(16)])
K31_DSA = dict(
    dsa_layers=[2, 3], index_num_heads=32, index_head_dim=128, index_topk=48, index_k_norm_type="layernorm"
)
K31_DSA |= dict(index_rope_dim=0, index_topk_freq=1, index_skip_topk_offset=1)
GLM5 = heads(2) | dict(
    q_lora_rank=64, kv_lora_rank=512, qk_nope_head_dim=64, qk_rope_head_dim=0, v_head_dim=64
)
GLM5 |= dict(hidden_size=128, intermediate_size=256, rms_norm_eps=1e-5, swiglu_limit=1.0, hc_mult=4, mhc=True)
GLM5 |= dict(index_topk=32, index_n_heads=32, index_head_dim=128, index_kpool=4, hc_sinkhorn_iters=20)
GLM5 |= dict(layer_types=["deepseek_sparse_attention", "linear_attention", "deepseek_sparse_attention"])
GLM5 |= dict(mlp_layer_types=["dense", "sparse", "sparse"])
GLM5 |= dict(
    linear_attn_config=dict(num_heads=2, head_dim=64, short_conv_kernel_size=4, gate_lower_bound=-5.0)
)
GLM4 = heads(6, 2) | dict(head_dim=64, hidden_size=128, num_hidden_layers=2, attention_bias=True)
GLM4 |= dict(use_qk_norm=True, partial_rotary_factor=0.5, rope_theta=1e6)
V4 = heads(4, 1) | dict(
    hidden_size=128, head_dim=512, qk_rope_head_dim=64, q_lora_rank=128, sliding_window=24
)
V4 |= dict(o_groups=2, o_lora_rank=128, index_n_heads=32, index_head_dim=128, index_topk=12)
V4 |= dict(n_routed_experts=8, num_experts_per_tok=3, n_shared_experts=1, routed_scaling_factor=1.5)
V4 |= dict(intermediate_size=128, moe_intermediate_size=128, scoring_func="sqrtsoftplus", swiglu_limit=1.0)
V4 |= dict(topk_method="noaux_tc", norm_topk_prob=True, hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6)
V4 |= dict(rope_theta=10000, compress_rope_theta=160000, max_position_embeddings=1048576)
V4 |= dict(
    rope_scaling=dict(
        type="yarn", factor=16, original_max_position_embeddings=65536, beta_fast=32, beta_slow=1
    )
)
V4 |= dict(quantization_config=FP8 | dict(scale_fmt="ue8m0"))
V41_FORMAT = V4["quantization_config"] | dict(weight_block_size=[32, 32], expert_dtype="fp4")
V41 = dict(num_hidden_layers=6, compress_ratios=[0, 2, 2, 1, 1, 1, 0, 0], rms_norm_eps=1e-20)
V41 |= dict(kv_source_layer_ids=[1, 3], index_source_layer_ids=[1, 3, 5], candidate_source_layer_id=3)
V41 |= dict(candidate_topk_blocks=6, candidate_block_size=4, engram_layer_ids=[1, 2], engram_pad_token_id=2)
V41 |= dict(engram_max_ngram_size=4, engram_n_heads=2, engram_head_dim=64, engram_vocab_size=100)
V41 |= dict(engram_num_embeddings=[660, 864], engram_compressed_vocab_size=446)

MODELS = {
    "llama": model(
        "llama", heads(8, 2), head_dim=64, rms_norm_eps=1e-5, rope_theta=500000.0, rope_scaling=LLAMA3
    ),
    "qwen2": model("qwen2", heads(4, 2), rope_theta=1e6, use_sliding_window=False, sliding_window=32),
    "qwen3": model("qwen3", heads(4, 2), head_dim=128, tie_word_embeddings=True, rope_theta=1000000),
    "deepseek_v2": model(
        "deepseek_v2", MLA, MOE, SOFTMAX, yarn(0.707, 0.707), q_lora_rank=None, routed_scaling_factor=1.0
    ),
    "deepseek_v3": model("deepseek_v3", MLA, MOE, GROUPS, SIGMOID, yarn(1.0, 1.0)),
    "youtu": model("youtu", MLA, PLAIN_ROPE, rope_interleave=True, tie_word_embeddings=True),
    "glm4_moe_lite": model(
        "glm4_moe_lite",
        MLA,
        MOE,
        heads(6),
        qk_nope_head_dim=192,
        v_head_dim=256,
        rms_norm_eps=1e-5,
        routed_scaling_factor=1.8,
        rope_theta=1000000,
    ),
    "kimi_linear": model("kimi_linear", MLA, KIMI, kda([1, 3], 4, 128, 4)),
    "kimi_k3": model(
        "kimi_linear",
        SLIM_MLA,
        K3,
        k3_kda([1, 2, 3, 5], 8, 32, 4, 5),
        packed_experts(mxfp4=True),
        num_hidden_layers=5,
        hidden_size=128,
        wrapper="kimi_k3",
    ),
    "kimi_k25": model(
        "kimi_k2",
        NARROW_MLA,
        MOE,
        SIGMOID,
        heads(2),
        yarn(1.0, 1.0),
        packed_experts(),
        num_hidden_layers=2,
        wrapper="kimi_k25",
    ),
    "deepseek_v32": model("deepseek_v32", MLA, MOE, GROUPS, SIGMOID, DSA, yarn(1.0, 1.0)),
    "glm_moe_dsa": model(
        "glm_moe_dsa", MLA, MOE, SIGMOID, SHARED_DSA, PLAIN_ROPE, head_dim=192, indexer_rope_interleave=True
    ),
    "hy_v4": model("hy_v4", MLA, MOE, SHARED_DSA, PLAIN_ROPE, HY_V4),
    "deepseek_v4": model(
        "deepseek_v4", V4, compress_ratios=[0, 4, 128, 0], num_hash_layers=2, expert_dtype="fp4"
    ),
    "deepseek_v41": model(
        "deepseek_v41_text", V4, V41, quantization_config=V41_FORMAT, wrapper="deepseek_v41"
    ),
    "glm4_moe": model("glm4_moe", MOE, GLM4),
    "minicpm3": model(
        "minicpm3",
        NARROW_MLA,
        heads(4),
        num_hidden_layers=2,
        rope_scaling=LONGROPE,
        tie_word_embeddings=True,
        scale_emb=12,
        scale_depth=2.1,
        dim_model_base=160,
        rms_norm_eps=1e-2,
    ),
    "glm5_next": model("glm5_next_text", MOE, GLM5, wrapper="glm5_next"),
    "kimi_k31": model(
        "kimi_linear",
        SLIM_MLA,
        K3,
        k3_kda([1], 2, 32, 4, 3),
        num_hidden_layers=3,
        hidden_size=128,
        dsa_config=K31_DSA,
        wrapper="kimi_k31",
    ),
    # FP8 weights, with partial blocks: stored so, and converted while loading.
    "deepseek_v32-fp8": model(
        "deepseek_v32",
        MLA,
        MOE,
        SIGMOID,
        DSA,
        heads(4),
        yarn(1.0, 1.0),
        num_hidden_layers=2,
        hidden_size=320,
        index_topk=100,
        index_n_heads=64,
        quantization_config=FP8,
    ),
    "glm4_moe_lite-to-fp8": model(
        "glm4_moe_lite",
        NARROW_MLA,
        MOE,
        ODD_WIDTHS,
        heads(4),
        num_hidden_layers=2,
        flags=("--quantization", "fp8"),
    ),
    # Other sizes, switches and file layouts.
    "qwen2-odd": model(
        "qwen2",
        heads(5, 1),
        hidden_size=190,
        intermediate_size=333,
        rope_parameters=QWEN_YARN,
        torch_dtype="float32",
    ),
    "qwen2-windows": model("qwen2", heads(4, 2), WINDOWS, sliding_window=33, max_window_layers=2),
    "qwen3-windows": model(
        "qwen3",
        heads(4, 1),
        WINDOWS,
        head_dim=64,
        sliding_window=20,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"],
    ),
    "deepseek_v2-40-heads": model(
        "deepseek_v2",
        NARROW_MLA,
        MOE,
        GROUPS,
        SOFTMAX,
        ODD_WIDTHS,
        heads(40),
        yarn(1.0, 0.707),
        topk_method="group_limited_greedy",
        num_hidden_layers=2,
        torch_dtype="float16",
        shards=3,
    ),
    "kimi_k2-20-heads": model(
        "kimi_k2",
        MLA,
        MOE,
        SIGMOID,
        ODD_WIDTHS,
        heads(20),
        yarn(1.0, 1.0),
        num_hidden_layers=2,
        rope_interleave=False,
        attention_bias=True,
        shards=2,
    ),
    "kimi_linear-odd": model(
        "kimi_linear", NARROW_MLA, heads(5), KIMI, ODD_WIDTHS, kda([1, 2, 4], 3, 64, 3), q_lora_rank=40
    ),
    "kimi_k3-real-heads": model(
        "kimi_linear",
        MLA,
        heads(3),
        K3,
        ODD_WIDTHS,
        k3_kda([1, 3], 3, 128, 4, 3),
        num_hidden_layers=3,
        routed_expert_hidden_size=100,
        activation_situ_linear_beta=None,
        wrapper="kimi_k3",
    ),
}
# With an MTP layer that really predicts. `mtp` turns the config into that of the layer alone.
DRAFTS = 3
ONE_LAYER = dict(num_hidden_layers=1, first_k_dense_replace=0)
WITH_MTP = heads(4) | dict(num_nextn_predict_layers=1, num_hidden_layers=2)
PREDICTING = {
    "dense-mtp": model(
        "glm4_moe_lite",
        MLA,
        MOE,
        WITH_MTP,
        rope_theta=1000000,
        mtp=ONE_LAYER | dict(mlp_layer_types=["sparse"]),
    ),
    "sparse-mtp": model(
        "glm_moe_dsa",
        MLA,
        MOE,
        SIGMOID,
        DSA,
        PLAIN_ROPE,
        WITH_MTP,
        indexer_types=["full", "shared"],
        mlp_layer_types=["dense", "sparse"],
        indexer_rope_interleave=True,
        mtp=ONE_LAYER | dict(indexer_types=["full"], mlp_layer_types=["sparse"]),
    ),
    "hybrid-mtp": model(
        "kimi_linear", MLA, KIMI, WITH_MTP, kda([1], 2, 128, 4, 2), mtp=ONE_LAYER | kda([], 2, 128, 4, 1)
    ),
    "pooled-mtp": model(
        "glm5_next_text",
        MOE,
        GLM5,
        WITH_MTP,
        index_topk=16,
        layer_types=["linear_attention", "deepseek_sparse_attention"],
        mlp_layer_types=["dense", "sparse"],
        mtp=ONE_LAYER | dict(layer_types=["deepseek_sparse_attention"], mlp_layer_types=["sparse"]),
        wrapper="glm5_next",
    ),
    "compressed-mtp": model(
        "deepseek_v4",
        V4,
        WITH_MTP,
        heads(4, 1),
        head_dim=128,
        compress_ratios=[128, 4, 0],
        num_hash_layers=1,
        expert_dtype="fp4",
        mtp=ONE_LAYER,
    ),
    "gqa-mtp": model("glm4_moe", MOE, GLM4, heads(6, 1), num_nextn_predict_layers=1, mtp=ONE_LAYER),
}


# With grouped weights. Heads of 48 let tensor-parallel ranks cut the groups of the output projection.
SMALL_MOE = MLA | NARROW_MLA | MOE | SIGMOID | dict(num_hidden_layers=2, moe_intermediate_size=192)
GROUPED = {
    "deepseek_v3-packed": model(
        "deepseek_v3",
        SMALL_MOE,
        PLAIN_ROPE,
        v_head_dim=48,
        torch_dtype="float16",
        quantization_config=packing(
            packing_group(r"re:.*\.experts\."),
            packing_group("re:.*shared_experts", mxfp4=True),
            packing_group(
                "re:.*q_b_proj", r"re:model\.layers\.0.*o_proj", strategy="channel", group_size=None
            ),
            packing_group(group_size=128),
            ignore=["lm_head", "model.layers.1.self_attn.kv_a_proj_with_mqa"],
        ),
    ),
    "qwen3-to-int8": model(
        "qwen3", heads(8), head_dim=48, num_hidden_layers=2, tie_word_embeddings=True, flags=("-q", "int8")
    ),
    "deepseek_v3-fp8-to-int8": model(
        "deepseek_v3", SMALL_MOE, PLAIN_ROPE, heads(4), quantization_config=FP8, flags=("-q", "int8")
    ),
    "mtp-to-int4": model(
        "glm4_moe_lite",
        SMALL_MOE,
        WITH_MTP,
        intermediate_size=330,
        rope_theta=1000000,
        mtp=ONE_LAYER | dict(mlp_layer_types=["sparse"]),
        flags=("-q", "int4"),
    ),
}


def dspark(target, architecture, *parts, tables=(), **fields):
    """A drafter for one of the above. `tables` says whether its checkpoint has an embedding and a head."""
    sizes = (MODELS | PREDICTING)[target]["config"]
    config = {key: sizes[key] for key in ("vocab_size", "hidden_size")} | dict(architectures=[architecture])
    for part in (*parts, fields):
        config |= part
    return {f"{target}-dspark": dict(target=target, config=config, tables=tables)}


DRAFT_LAYERS = dict(num_hidden_layers=2, intermediate_size=192, rms_norm_eps=1e-2, torch_dtype="bfloat16")
DRAFT_LAYERS |= dict(max_position_embeddings=8192)
QWEN_DRAFT = DRAFT_LAYERS | heads(4, 1) | dict(model_type="qwen3", head_dim=64, rope_parameters=QWEN_YARN)
K3_DRAFT = (
    DRAFT_LAYERS | MLA | heads(4) | dict(model_type="k3_dspark", mla_use_nope=False, num_target_layers=2)
)
K3_DRAFT |= dict(rope_parameters=QWEN_YARN | dict(mscale=1.0, mscale_all_dim=1.0), target_layer_ids=[0, 1])
MARKOV = dict(markov_rank=256, markov_head_type="vanilla", enable_confidence_head=True)
MASK = dict(mask_token_id=3)
# Each is spelled as one of the published drafters is. Those for the targets with an MTP layer really predict.
DSPARKS = dspark(
    "dense-mtp", "K3DSparkModel", K3_DRAFT, MARKOV, MASK, target_num_hidden_layers=2, tables=["embed_tokens"]
)
DSPARKS |= dspark(
    "hybrid-mtp",
    "K3DSparkModel",
    K3_DRAFT,
    MARKOV,
    MASK,
    fc_norm=True,
    dflash_config=dict(causal=True),
    rope_parameters=QWEN_YARN | dict(mscale=1.0, mscale_all_dim=0.0, attn_factor=0.74),
)
DSPARKS |= dspark(
    "sparse-mtp",
    "DSparkDraftModel",
    QWEN_DRAFT,
    MARKOV,
    num_target_layers=2,
    dflash_config=MASK | dict(target_layer_ids=[0]),
)
DSPARKS |= dspark(
    "qwen3",
    "Qwen3DSparkModel",
    QWEN_DRAFT,
    heads(4, 2),
    MASK,
    markov_rank=0,
    target_layer_ids=[-1, 1],
    tables=["embed_tokens", "lm_head"],
)
DSPARKS |= dspark(
    "qwen2-odd",
    "DSparkDraftModel",
    MARKOV,
    MASK,
    markov_rank=20,
    speculators_model_type="dspark",
    transformer_layer_config=QWEN_DRAFT | dict(layer_types=2 * ["sliding_attention"], sliding_window=21),
    aux_hidden_state_layer_ids=[1, 2, 3],
    tables=["embed_tokens", "lm_head"],
)
DSPARKS |= dspark(
    "kimi_k3",
    "K3DSparkModel",
    K3_DRAFT,
    SLIM_MLA,
    MARKOV,
    MASK,
    markov_rank=16,
    num_target_layers=3,
    target_layer_ids=[1, 2, 4],
    tables=["embed_tokens"],
)
DSPARKS |= dspark(
    "kimi_k3-real-heads",
    "DSparkDraftModel",
    QWEN_DRAFT,
    MARKOV,
    dflash_config=MASK | dict(target_layer_ids=[0, 1, 2]),
)
DSPARKS |= dspark(
    "kimi_k31",
    "K3DSparkModel",
    K3_DRAFT,
    SLIM_MLA,
    MARKOV,
    MASK,
    markov_rank=16,
    target_layer_ids=[0, 2],
    tables=["embed_tokens"],
)
DSPARKS |= dspark("qwen3-windows", "Qwen3DSparkModel", QWEN_DRAFT, MARKOV, MASK, target_layer_ids=[0, 2])
BUILT_IN = dict(dspark_block_size=5, dspark_noise_token_id=3, dspark_markov_rank=128)
DSPARKS |= dspark("compressed-mtp", "DeepseekV4ForCausalLM", BUILT_IN, dspark_target_layer_ids=[0, 1])
DSPARKS |= dspark(
    "deepseek_v41",
    "DeepseekV41ForCausalLM",
    BUILT_IN,
    dspark_target_layer_ids=[4, 5],
    dspark_n_routed_experts=4,
    dspark_num_experts_per_tok=2,
    num_nextn_predict_layers=2,
)
COMPRESSED = [name for name, spec in (MODELS | PREDICTING).items() if "compress_ratios" in spec["config"]]
# These keep a state for each sequence.
HYBRID = [name for name, spec in (MODELS | PREDICTING).items() if "linear_attn_config" in spec["config"]]
HYBRID += COMPRESSED
SPARSE = [name for name, spec in MODELS.items() if {"index_topk", "dsa_config"} & spec["config"].keys()]
LATENT = [name for name, spec in MODELS.items() if "kv_lora_rank" in spec["config"]]
FP8_CACHES = [
    ("qwen3", "fp8"),
    ("qwen3-windows", "fp8"),
    ("kimi_linear-odd", "fp8"),
    ("deepseek_v3", "fp8"),
    ("youtu", "fp8_ds_mla"),
    ("deepseek_v32", "fp8_ds_mla"),
    ("hy_v4", "fp8"),
    ("glm5_next", "fp8"),
    ("kimi_k31", "fp8"),
    ("deepseek_v4", "fp8"),
]
