"""DSpark drafters for the oracle's checkpoints, and their drafts in plain PyTorch.

transformers has no such model. This follows the paper (arXiv 2607.05147), with no cache: for every block it
computes the whole context again.
"""

import math

import torch
from torch.nn.functional import rms_norm, silu
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding


class Drafter:
    def __init__(self, published):
        """Takes a config in any trainer's spelling."""
        c = published | published.get("transformer_layer_config", {}) | published.get("dflash_config", {})
        self.config, self.latent = c, c["model_type"] == "k3_dspark"
        self.depths = c.get("aux_hidden_state_layer_ids") or [i + 1 for i in c["target_layer_ids"]]
        self.anchor_proposes = c.get("sample_from_anchor", "aux_hidden_state_layer_ids" not in c)
        self.ends = (
            ("context_proj", "context_norm", "final_norm") if self.latent else ("fc", "hidden_norm", "norm")
        )
        self.weights = {}

    def attention_shapes(self):
        c = self.config
        hidden, heads = c["hidden_size"], c["num_attention_heads"]
        if not self.latent:
            dim, kv = c["head_dim"], c["head_dim"] * c["num_key_value_heads"]
            shapes = dict(q_proj=(heads * dim, hidden), k_proj=(kv, hidden), v_proj=(kv, hidden))
            return shapes | dict(q_norm=(dim,), k_norm=(dim,), o_proj=(hidden, heads * dim))
        rank, latent, value = c["q_lora_rank"], c["kv_lora_rank"], c["v_head_dim"]
        nope, rope = c["qk_nope_head_dim"], c["qk_rope_head_dim"]
        shapes = dict(q_a_proj=(rank, hidden), q_a_layernorm=(rank,), q_b_proj=(heads * (nope + rope), rank))
        shapes |= dict(kv_a_proj_with_mqa=(latent + rope, hidden), kv_a_layernorm=(latent,))
        return shapes | dict(kv_b_proj=(heads * (nope + value), latent), o_proj=(hidden, heads * value))

    def shapes(self):
        """Of all tensors but the embedding and the head."""
        c = self.config
        hidden, width, rank = c["hidden_size"], c["intermediate_size"], c["markov_rank"]
        layer = {f"self_attn.{name}": shape for name, shape in self.attention_shapes().items()}
        layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        layer |= {f"mlp.{x}_proj": (width, hidden) for x in ("gate", "up")} | {
            "mlp.down_proj": (hidden, width)
        }
        shapes = {
            f"layers.{i}.{n}": shape for i in range(c["num_hidden_layers"]) for n, shape in layer.items()
        }
        shapes |= zip(self.ends, [(hidden, len(self.depths) * hidden), (hidden,), (hidden,)], strict=True)
        shapes |= {f"fc_norm.{i}": (hidden,) for i in range(len(self.depths)) if c.get("fc_norm")}
        shapes |= {f"markov_head.markov_w{i}": (c["vocab_size"], rank) for i in (1, 2) if rank}
        shapes["confidence_head.proj"] = (1, hidden + rank)
        return {f"{name}.weight": shape for name, shape in shapes.items()} | {
            "confidence_head.proj.bias": (1,)
        }

    def apply(self, name, x):
        weight = self.weights[f"{name}.weight"]
        return (
            x @ weight.T
            if weight.dim() == 2
            else rms_norm(x, weight.shape, weight, self.config["rms_norm_eps"])
        )

    def rotate(self, x):
        """[rows, heads, dim], where row i is at position i."""
        rope = dict(self.config["rope_parameters"])
        factor = rope.pop("attn_factor", 1)
        config = Qwen3Config(
            head_dim=x.shape[-1],
            rope_parameters=rope,
            max_position_embeddings=self.config["max_position_embeddings"],
        )
        cos, sin = (
            factor * y[0, :, None] for y in Qwen3RotaryEmbedding(config)(x, torch.arange(len(x))[None])
        )
        a, b = (x[..., 0::2], x[..., 1::2]) if self.latent else x.chunk(2, -1)
        return torch.cat([a, b], -1) * cos + torch.cat([-b, a], -1) * sin

    def grouped_heads(self, apply, x):
        q, k, v = (apply(f"{name}_proj", x).unflatten(1, (-1, self.config["head_dim"])) for name in "qkv")
        q, k = self.rotate(apply("q_norm", q)), self.rotate(apply("k_norm", k))
        return q, *(y.repeat_interleave(q.shape[1] // y.shape[1], 1) for y in (k, v))

    def latent_heads(self, apply, x):
        c = self.config
        heads, nope, rope = (c["num_attention_heads"], -1), c["qk_nope_head_dim"], c["rope_parameters"]
        q = apply("q_b_proj", apply("q_a_layernorm", apply("q_a_proj", x))).unflatten(1, heads)
        latent, shared = apply("kv_a_proj_with_mqa", x).tensor_split([c["kv_lora_rank"]], 1)
        k, v = apply("kv_b_proj", apply("kv_a_layernorm", latent)).unflatten(1, heads).tensor_split([nope], 2)
        q = torch.cat([q[..., :nope], self.rotate(q[..., nope:])], 2)
        k = torch.cat([k, self.rotate(shared[:, None]).expand(-1, k.shape[1], -1)], 2)
        return q * (1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(rope.get("factor", 1))) ** 2, k, v

    def attend(self, layer, context, block):
        """The block's queries, over the rows of the context and of the block."""

        def apply(name, x):
            return self.apply(f"layers.{layer}.self_attn.{name}", x)

        q, k, v = (self.latent_heads if self.latent else self.grouped_heads)(
            apply, torch.cat([context, block])
        )
        scores = torch.einsum("qhd,khd->hqk", q[len(context) :], k) / math.sqrt(k.shape[-1])
        ahead = torch.arange(len(k)) - torch.arange(len(context), len(k))[:, None]
        window = self.config.get("sliding_window")
        if window:
            scores = scores.masked_fill(ahead <= -window, -torch.inf)
        if self.config.get("causal", window):
            scores = scores.masked_fill(ahead > 0, -torch.inf)
        return apply("o_proj", torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))

    def propose(self, streams, token, count):
        """The logits of `count` greedy drafts after `token`. streams[n] has the target's residual stream
        after n layers, for each earlier token."""
        c, (projection, context_norm, final_norm) = self.config, self.ends
        taps = [
            self.apply(f"fc_norm.{i}", streams[n]) if c.get("fc_norm") else streams[n]
            for i, n in enumerate(self.depths)
        ]
        context = self.apply(context_norm, self.apply(projection, torch.cat(taps, 1)))
        x = self.weights["embed_tokens.weight"][
            [token] + [c["mask_token_id"]] * (count - self.anchor_proposes)
        ]
        for i in range(c["num_hidden_layers"]):
            x = x + self.attend(i, context, self.apply(f"layers.{i}.input_layernorm", x))
            h = self.apply(f"layers.{i}.post_attention_layernorm", x)
            gate, up = (self.apply(f"layers.{i}.mlp.{name}_proj", h) for name in ("gate", "up"))
            x = x + self.apply(f"layers.{i}.mlp.down_proj", silu(gate) * up)
        logits = self.apply("lm_head", self.apply(final_norm, x))[-count:]
        for row in logits if c["markov_rank"] else ():
            row += self.apply("markov_head.markov_w2", self.weights["markov_head.markov_w1.weight"][token])
            token = int(row.argmax())
        return logits
