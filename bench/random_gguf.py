"""Writes a GGUF file of random weights for llama.cpp, in the shape of DeepSeek-V2-Lite or GLM-4.7-Flash.

The tensors are those that llama.cpp's converter makes, and are scaled like `--load-format dummy`'s, so both
engines spread their tokens over the experts alike. Kimi-Linear's are listed too, but only to be counted.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from harness import Json
from numpy.typing import NDArray

POOL_ELEMENTS = 1 << 23  # each matrix repeats this many numbers, from a place of its own
MODEL_TYPES = ("deepseek_v2", "glm4_moe_lite")  # that can be written
BLOCK = 32  # elements that are quantized together


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    deviation: float = 0  # 0 for one that keeps the size of its input
    suffix: str = "weight"

    @property
    def stays_fp32(self) -> bool:
        return len(self.shape) == 1 or self.name.endswith("gate_inp")


def feed_forward(name: str, hidden: int, width: int, *experts: int) -> Iterator[Tensor]:
    yield Tensor(name.format("gate"), (*experts, width, hidden))
    yield Tensor(name.format("up"), (*experts, width, hidden))
    yield Tensor(name.format("down"), (*experts, hidden, width))


def is_recurrent(config: Json, layer: int) -> bool:
    return layer + 1 in config.get("linear_attn_config", {}).get("kda_layers", [])


def expert_counts(config: Json) -> tuple[int, int, int]:
    """Routed, chosen for a token, and shared."""
    if "num_experts" in config:
        return config["num_experts"], config["num_experts_per_token"], config["num_shared_experts"]
    return config["n_routed_experts"], config["num_experts_per_tok"], config["n_shared_experts"]


def mla_tensors(config: Json) -> Iterator[Tensor]:
    hidden, heads, latent = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    if rank := config["q_lora_rank"]:
        yield Tensor("attn_q_a", (rank, hidden))
        yield Tensor("attn_q_a_norm", (rank,))
    yield Tensor("attn_q_b" if rank else "attn_q", (heads * (nope + rope), rank or hidden))
    yield Tensor("attn_kv_a_mqa", (latent + rope, hidden))
    yield Tensor("attn_kv_a_norm", (latent,))
    yield Tensor("attn_k_b", (heads, latent, nope), latent**-0.5)
    yield Tensor("attn_v_b", (heads, value, latent))
    yield Tensor("attn_output", (hidden, heads * value))


def kda_matrices(config: Json) -> Iterator[Tensor]:
    hidden, kda = config["hidden_size"], config["linear_attn_config"]
    rank, width = kda["head_dim"], kda["num_heads"] * kda["head_dim"]
    yield Tensor("attn_qkv", (3 * width, hidden))
    yield Tensor("ssm_gates_a", (2 * rank + kda["num_heads"], hidden))
    yield Tensor("ssm_gates_b", (2 * width, rank))
    yield Tensor("attn_output", (hidden, width))


def layer_tensors(config: Json, layer: int) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    yield Tensor("attn_norm", (hidden,))
    yield from kda_matrices(config) if is_recurrent(config, layer) else mla_tensors(config)
    yield Tensor("ffn_norm", (hidden,))
    if layer < config["first_k_dense_replace"]:
        yield from feed_forward("ffn_{}", hidden, config["intermediate_size"])
        return
    (experts, _, shared), width = expert_counts(config), config["moe_intermediate_size"]
    yield Tensor("ffn_gate_inp", (experts, hidden))
    if config.get("topk_method") == "noaux_tc":
        yield Tensor("exp_probs_b", (experts,), suffix="bias")
    yield from feed_forward("ffn_{}_exps", hidden, width, experts)
    yield from feed_forward("ffn_{}_shexp", hidden, width * shared)


def tensors(config: Json) -> Iterator[Tensor]:
    hidden, vocabulary, layers = config["hidden_size"], config["vocab_size"], config["num_hidden_layers"]
    yield Tensor("token_embd", (vocabulary, hidden), math.sqrt(layers))
    yield Tensor("output_norm", (hidden,))
    yield Tensor("output", (vocabulary, hidden))
    for layer in range(layers):
        for tensor in layer_tensors(config, layer):
            yield tensor._replace(name=f"blk.{layer}.{tensor.name}")


def describe(writer: gguf.GGUFWriter, config: Json) -> None:
    latent, rope = config["kv_lora_rank"], config["qk_rope_head_dim"]
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(config["q_lora_rank"] or 0)
    writer.add_kv_lora_rank(latent)
    writer.add_key_length(latent + rope)
    writer.add_value_length(latent)
    writer.add_key_length_mla(config["qk_nope_head_dim"] + rope)
    writer.add_value_length_mla(config["v_head_dim"])
    writer.add_rope_dimension_count(rope)
    writer.add_rope_freq_base(config["rope_theta"])
    if yarn := config.get("rope_scaling"):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(yarn["factor"])
        writer.add_rope_scaling_orig_ctx_len(yarn["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_log_mul(0.1 * yarn["mscale_all_dim"])

    writer.add_leading_dense_block_count(config["first_k_dense_replace"])
    writer.add_expert_count(config["n_routed_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_shared_count(config["n_shared_experts"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_weights_scale(config["routed_scaling_factor"])
    writer.add_expert_weights_norm(config["norm_topk_prob"])
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType[config["scoring_func"].upper()])


class Numbers:
    """Random tensors, as the bytes of one format. Drawing billions of numbers would be slow."""

    def __init__(self, kind: gguf.GGMLQuantizationType) -> None:
        self.kind = kind
        self.random = np.random.default_rng(0)
        self.pools: dict[float, NDArray[Any]] = {}  # by deviation: [blocks][bytes]

    def make(self, tensor: Tensor) -> NDArray[Any]:
        deviation = tensor.deviation or tensor.shape[-1] ** -0.5
        if len(tensor.shape) == 1:
            return np.full(tensor.shape, tensor.suffix == "weight", np.float32)
        if tensor.stays_fp32:
            return self.random.normal(0, deviation, tensor.shape).astype(np.float32)
        blocks = math.prod(tensor.shape) // BLOCK
        if deviation not in self.pools:
            numbers = self.random.standard_normal((min(blocks, POOL_ELEMENTS // BLOCK), BLOCK), np.float32)
            self.pools[deviation] = gguf.quantize(numbers * np.float32(deviation), self.kind).view(np.uint8)
        pool = self.pools[deviation]
        return np.resize(np.roll(pool, self.random.integers(len(pool)), axis=0), (blocks, pool.shape[1]))


def write(path: Path, config: Json, format_name: str) -> None:
    """`format_name` is llama.cpp's: F16, BF16, Q8_0 or Q4_0. Holds one tensor in memory at a time."""
    numbers = Numbers(gguf.GGMLQuantizationType[format_name])
    unfinished = path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "deepseek2")
    describe(writer, config)
    for tensor in tensors(config):
        kind = gguf.GGMLQuantizationType.F32 if tensor.stays_fp32 else numbers.kind
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor_info(
            f"{tensor.name}.{tensor.suffix}", shape, np.dtype(np.uint8), math.prod(shape), kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors(config):
        writer.write_tensor_data(numbers.make(tensor))
    writer.close()
    unfinished.rename(path)
