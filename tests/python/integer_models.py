"""A dense, a windowed and a hybrid checkpoint, tiny and made by integer arithmetic, so that they have the
same bits everywhere. Stored pool values depend on them, so they must never change."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file

WIDTH, VOCAB = 16, 64

SHARED = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
LATENT = {
    "q_lora_rank": None,
    "kv_lora_rank": 4,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 2,
    "v_head_dim": 4,
}
LATENT |= {"first_k_dense_replace": 2}
RECURRENT = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 1, "head_dim": 32}
CONFIGS = {
    "dense": {"model_type": "deepseek_v3", **LATENT},
    "windowed": {
        "model_type": "qwen3",
        "head_dim": 4,
        "use_sliding_window": True,
        "sliding_window": 30,
        "max_window_layers": 1,
    },
    "hybrid": {
        "model_type": "kimi_linear",
        "mla_use_nope": True,
        "linear_attn_config": RECURRENT | {"short_conv_kernel_size": 4},
        **LATENT,
    },
}

MLA = {"q_proj": (6, WIDTH), "kv_a_proj_with_mqa": (6, WIDTH), "kv_a_layernorm": (4,), "kv_b_proj": (8, 4)}
MLA |= {"o_proj": (WIDTH, 4)}
GQA = {f"{x}_proj": (4, WIDTH) for x in "qkv"} | {"q_norm": (4,), "k_norm": (4,), "o_proj": (WIDTH, 4)}
KDA = {f"{x}_proj": (32, WIDTH) for x in ("q", "k", "v", "f_a", "g_a")}
KDA |= {"f_b_proj": (32, 32), "g_b_proj": (32, 32), "o_proj": (WIDTH, 32)}
KDA |= {f"{x}_conv1d": (32, 1, 4) for x in "qkv"} | {"b_proj": (1, WIDTH), "o_norm": (32,)}
MIXERS = {"dense": [MLA, MLA], "windowed": [GQA, GQA], "hybrid": [KDA, MLA]}


def tensor(name, shape):
    count = np.arange(np.prod(shape), dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()))
    steps = (count * count * np.uint64(2654435761) >> np.uint64(13)) % np.uint64(256)
    return ((steps.astype(np.float32) - 128) / 256 + ("norm" in name)).reshape(shape)


def write_checkpoint(folder, kind):
    shapes = {"model.embed_tokens.weight": (VOCAB, WIDTH), "lm_head.weight": (VOCAB, WIDTH)}
    shapes["model.norm.weight"] = (WIDTH,)
    for layer, mixer in enumerate(MIXERS[kind]):
        own = {f"self_attn.{name}": shape for name, shape in mixer.items()}
        own |= {f"mlp.{x}_proj": (WIDTH, WIDTH) for x in ("gate", "up", "down")}
        own |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    if kind == "hybrid":
        shapes |= {"model.layers.0.self_attn.A_log": (1, 1, 1, 1), "model.layers.0.self_attn.dt_bias": (32,)}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(SHARED | CONFIGS[kind]))
    save_file({name: tensor(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    return folder
