"""Writes a random checkpoint with a shape's dimensions, and the published tensor names and weight formats.

    python bench/random_checkpoint.py k2-rank FOLDER [--hf-overrides '{"num_hidden_layers": 4}']

Two engines that load the same files choose the same experts, which their own dummy weights would not.
It needs no GPU, and takes about as long as writing the files.
"""

import argparse
import json
import math
import os
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
import torch
from harness import Json
from model_shapes import SHAPES, config_of

DTYPES = {
    torch.float32: "F32", torch.bfloat16: "BF16", torch.float8_e4m3fn: "F8_E4M3", torch.uint8: "U8",
    torch.int32: "I32",
}  # fmt: skip
E2M1_RMS = 2.93  # of the 16 codes
INT4_RMS = 4.3  # of the codes from -7 to 7


class Shard:
    """The tensors of one file. Each matrix keeps the size of its input, times a gain."""

    def __init__(self, config: Json, seed: int) -> None:
        self.config = config
        quantization = config.get("quantization_config", {})
        self.format = quantization.get("format", quantization.get("quant_method"))
        self.generator = torch.Generator().manual_seed(seed)
        self.random = random.Random(seed)
        self.tensors: dict[str, torch.Tensor] = {}

    def normal(self, *sizes: int) -> torch.Tensor:
        return torch.randn(sizes, generator=self.generator)

    def integers(self, low: int, high: int, *sizes: int) -> torch.Tensor:
        return torch.randint(low, high, sizes, generator=self.generator, dtype=torch.uint8)

    def put(self, name: str, tensor: torch.Tensor) -> None:
        self.tensors[name] = tensor

    def norm(self, name: str, width: int) -> None:
        self.put(f"{name}.weight", (1 + 0.1 * self.normal(width)).bfloat16())

    def wide(self, name: str, rows: int, columns: int, gain: float = 1) -> None:
        self.put(f"{name}.weight", (self.normal(rows, columns) * (gain / columns**0.5)).bfloat16())

    def quantize(self, count: int, rows: int, columns: int, deviation: float) -> dict[str, torch.Tensor]:
        """The tensors of `count` matrices, stacked, by the last part of their names."""
        if self.format == "fp8":
            scale = 2.0 ** round(math.log2(deviation / 40))
            codes = self.normal(count, rows, columns).mul_(deviation / scale).clamp_(-448, 448)
            scales = scale / 2 * (1 + self.integers(0, 2, count, -(-rows // 128), -(-columns // 128)))
            return {"weight": codes.to(torch.float8_e4m3fn), "weight_scale_inv": scales}
        pairs = self.integers(1 if self.format == "pack-quantized" else 0, 16, 2, count, rows, columns // 2)
        packed, groups = pairs[0] | pairs[1] << 4, (count, rows, columns // 32)
        if self.format == "mxfp4-pack-quantized":
            exponent = 127 + math.floor(math.log2(deviation / E2M1_RMS))
            return {"weight_packed": packed, "weight_scale": self.integers(exponent, exponent + 2, *groups)}
        scales = (0.5 + torch.rand(groups, generator=self.generator)) * (deviation / INT4_RMS)
        return {
            "weight_packed": packed.view(torch.int32),
            "weight_scale": scales.bfloat16(),
            "weight_shape": torch.tensor([[rows, columns]] * count, dtype=torch.int32),
        }

    def matrices(self, names: list[str], rows: int, columns: int, gain: float = 1) -> None:
        """Drawing every expert would take minutes, so each is a random window on the elements of two."""
        count, deviation = min(len(names), 2), gain / columns**0.5
        if self.format == "fp8" or (self.format and ".experts." in names[0]):
            stacks = self.quantize(count, rows, columns, deviation)
        else:
            stacks = {"weight": self.normal(count, rows, columns).mul_(deviation).bfloat16()}
        for part, stack in stacks.items():
            shape, elements = stack.shape[1:], stack.flatten()
            slides = count > 1 and part != "weight_shape"
            for name in names:
                start = self.random.randrange(shape.numel()) if slides else 0
                self.tensors[f"{name}.{part}"] = elements[start : start + shape.numel()].view(shape)

    def matrix(self, name: str, rows: int, columns: int, gain: float = 1) -> None:
        self.matrices([name], rows, columns, gain)

    def mlps(
        self, names: list[str], hidden: int, width: int, parts: str = "gate_proj up_proj down_proj"
    ) -> None:
        sizes = (width, hidden, 1), (width, hidden, 1), (hidden, width, 0.3)
        for part, size in zip(parts.split(), sizes, strict=True):
            self.matrices([f"{name}.{part}" for name in names], *size)

    def indexer(self, name: str) -> None:
        c, width = self.config, self.config["index_head_dim"]
        self.matrix(f"{name}.wq_b", c["index_n_heads"] * width, c["q_lora_rank"])
        self.matrix(f"{name}.wk", width, c["hidden_size"])
        self.wide(f"{name}.weights_proj", c["index_n_heads"], c["hidden_size"])
        self.put(f"{name}.k_norm.weight", 1 + 0.1 * self.normal(width))
        self.put(f"{name}.k_norm.bias", 0.1 * self.normal(width))

    def mla(self, name: str) -> None:
        c = self.config
        hidden, heads, latent, rank = (
            c["hidden_size"],
            c["num_attention_heads"],
            c["kv_lora_rank"],
            c["q_lora_rank"],
        )
        nope, rope, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
        if rank:
            self.matrix(f"{name}.q_a_proj", rank, hidden)
            self.norm(f"{name}.q_a_layernorm", rank)
        self.matrix(f"{name}.q_b_proj" if rank else f"{name}.q_proj", heads * (nope + rope), rank or hidden)
        self.matrix(f"{name}.kv_a_proj_with_mqa", latent + rope, hidden)
        self.norm(f"{name}.kv_a_layernorm", latent)
        self.matrix(f"{name}.kv_b_proj", heads * (nope + value), latent)
        self.matrix(f"{name}.o_proj", hidden, heads * value, 0.5)
        if c.get("mla_use_output_gate"):
            self.matrix(f"{name}.g_proj", heads * value, hidden)

    def kda(self, name: str) -> None:
        hidden, kda = self.config["hidden_size"], self.config["linear_attn_config"]
        heads, rank = kda["num_heads"], kda["head_dim"]
        width = heads * rank
        for part in "qkv":
            self.matrix(f"{name}.{part}_proj", width, hidden)
            taps = 0.5 * self.normal(width, 1, kda["short_conv_kernel_size"])
            self.put(f"{name}.{part}_conv1d.weight", taps.bfloat16())
        for part in "f" if kda.get("use_full_rank_gate") else "fg":
            self.matrix(f"{name}.{part}_a_proj", rank, hidden)
            self.matrix(f"{name}.{part}_b_proj", width, rank)
        if kda.get("use_full_rank_gate"):
            self.matrix(f"{name}.g_proj", width, hidden)
        self.matrix(f"{name}.b_proj", heads, hidden)
        self.put(f"{name}.A_log", 0.5 + 0.7 * self.normal(1, 1, heads, 1))
        self.put(f"{name}.dt_bias", -4.5 + 1.5 * self.normal(width))
        self.norm(f"{name}.o_norm", rank)
        self.matrix(f"{name}.o_proj", hidden, width, 0.5)

    def experts(self, layer: str) -> None:
        c, kimi = self.config, "num_experts" in self.config
        name = f"{layer}.block_sparse_moe" if kimi else f"{layer}.mlp"
        count, shared = (
            (c["num_experts"], c["num_shared_experts"])
            if kimi
            else (c["n_routed_experts"], c["n_shared_experts"])
        )
        hidden, width = c["hidden_size"], c["moe_intermediate_size"]
        self.wide(f"{name}.gate", count, hidden)
        if kimi or c["topk_method"] == "noaux_tc":
            self.put(f"{name}.gate.e_score_correction_bias", 0.003 * self.normal(count))
        self.mlps([f"{name}.shared_experts"], hidden, width * shared)
        latent = c.get("routed_expert_hidden_size")
        if latent:
            self.wide(f"{name}.routed_expert_down_proj", latent, hidden)
            self.wide(f"{name}.routed_expert_up_proj", hidden, latent, 0.3)
            self.norm(f"{name}.routed_expert_norm", latent)
        routed = [f"{name}.experts.{expert}" for expert in range(count)]
        self.mlps(routed, latent or hidden, width, *(["w1 w3 w2"] if kimi else []))

    def attention_residual(self, name: str) -> None:
        if "attn_res_block_size" in self.config:
            self.norm(f"{name}_norm", self.config["hidden_size"])
            self.wide(f"{name}_proj", 1, self.config["hidden_size"])

    def layer(self, index: int) -> None:
        c, name = self.config, f"model.layers.{index}"
        self.norm(f"{name}.input_layernorm", c["hidden_size"])
        self.norm(f"{name}.post_attention_layernorm", c["hidden_size"])
        self.attention_residual(f"{name}.self_attention_res")
        self.attention_residual(f"{name}.mlp_res")
        recurrent = index + 1 in c.get("linear_attn_config", {}).get("kda_layers", [])
        (self.kda if recurrent else self.mla)(f"{name}.self_attn")
        if "index_topk" in c and ("indexer_types" not in c or c["indexer_types"][index] == "full"):
            self.indexer(f"{name}.self_attn.indexer")
        if index < c["first_k_dense_replace"]:
            self.mlps([f"{name}.mlp"], c["hidden_size"], c["intermediate_size"])
        else:
            self.experts(name)

    def embedding_and_head(self) -> None:
        vocabulary, hidden = self.config["vocab_size"], self.config["hidden_size"]
        self.wide("model.embed_tokens", vocabulary, hidden, hidden**0.5)
        self.attention_residual("model.output_attn_res")
        self.norm("model.norm", hidden)
        self.wide("lm_head", vocabulary, hidden, 2)


def save_file(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """The safetensors library refuses tensors that overlap. Like it, this puts the widest types first."""
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor, start = tensors[name], end
        end += tensor.nbytes
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            file.write(tensors[name].view(torch.uint8).numpy().data)


def write_shard(config: Json, folder: Path, index: int) -> dict[str, str]:
    shard, file = Shard(config, index), f"model-{index:05}.safetensors"
    if index < config["num_hidden_layers"]:
        shard.layer(index)
    else:
        shard.embedding_and_head()
    save_file(shard.tensors, folder / file)
    return dict.fromkeys(shard.tensors, file)


def write_weights(config: Json, folder: Path, threads: int = 1) -> None:
    with ThreadPoolExecutor(threads) as pool:
        shards = pool.map(lambda i: write_shard(config, folder, i), range(config["num_hidden_layers"] + 1))
        files = {name: file for shard in shards for name, file in shard.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=[name for name, shape in SHAPES.items() if not shape.only_dummy])
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--hf-overrides", type=json.loads, default={}, metavar="JSON")
    parser.add_argument("--threads", type=harness.count, default=len(os.sched_getaffinity(0)), metavar="N")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.folder.exists() and any(options.folder.iterdir()):
        parser.error(f"{options.folder} is not empty")
    options.folder.mkdir(parents=True, exist_ok=True)
    config = config_of(options.shape, options.hf_overrides)
    write_weights(config, options.folder, options.threads)
    (options.folder / "config.json").write_text(json.dumps(config, indent=1))


if __name__ == "__main__":
    main()
