"""Runs a transformers DeepSeek-V3 model with Latens's attention and cache in place of its own.

python examples/transformers_deepseek.py MODEL PROMPT... [--device cuda]
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from latens import Lease, PrefixCache
from latens.attention import Batch, LatentAttention, forward_context


class PagedMLA(torch.nn.Module):
    """Keeps the projections of a DeepseekV3Attention. The tokens of all sequences lie end to end."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original
        self.attention = LatentAttention(
            f"layers.{original.layer_idx}",
            latent_dim=original.kv_lora_rank,
            rope_dim=original.qk_rope_head_dim,
            scale=original.scaling,
        )

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: object
    ) -> tuple[Tensor, None]:
        m, x = self.original, hidden_states[0]
        query = m.q_proj(x) if m.q_proj else m.q_b_proj(m.q_a_layernorm(m.q_a_proj(x)))
        nope, rope = query.unflatten(1, (m.num_heads, -1)).split([m.qk_nope_head_dim, m.qk_rope_head_dim], -1)
        latent, rope_key = m.kv_a_proj_with_mqa(x).split([m.kv_lora_rank, m.qk_rope_head_dim], -1)

        rotate: Any = (
            deepseek.apply_rotary_pos_emb_interleave
            if m.config.rope_interleave
            else deepseek.apply_rotary_pos_emb
        )
        rope, rope_key = rotate(rope[None], rope_key[None, :, None], *position_embeddings, unsqueeze_dim=2)
        query = torch.cat([nope, rope[0]], -1)
        output = self.attention(query, m.kv_a_layernorm(latent), rope_key[0, :, 0], m.kv_b_proj.weight)
        return m.o_proj(output.flatten(1))[None], None


class Engine:
    """Greedy decoding of whole batches, which reuses the prefixes of earlier ones."""

    def __init__(self, model: Any, page_count: int = 256, page_size: int = 64) -> None:
        self.model, self.prefixes, self.caches = model, PrefixCache(page_count, page_size), {}
        for layer in model.model.layers:
            layer.self_attn = PagedMLA(layer.self_attn)
            attention = layer.self_attn.attention
            self.caches[attention.name] = attention.allocate_cache(
                page_count, page_size, model.dtype, model.device
            )

    def integers(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.model.device)

    def step(self, sequences: list[list[int]], leases: list[Lease]) -> list[int]:
        """Computes what each lease has not published, and gives each sequence's next token."""
        tokens, positions, slots, starts = [], [], [], [0]
        for sequence, lease in zip(sequences, leases, strict=True):
            if copy := lease.copy:
                for cache in self.caches.values():
                    cache.pages[copy[1]] = cache.pages[copy[0]]
            tokens += sequence[lease.published_count :]
            positions += list(range(lease.published_count, len(sequence)))
            slots += lease.slots()
            starts.append(len(tokens))
        width = max(len(lease.pages) for lease in leases)
        batch = Batch(
            lengths=self.integers([len(lease) for lease in leases]),
            page_tables=self.integers([lease.pages + [-1] * (width - len(lease.pages)) for lease in leases]),
            slots=self.integers(slots),
            query_starts=self.integers(starts),
            max_queries=max(len(lease) - lease.published_count for lease in leases),
        )
        with torch.inference_mode(), forward_context(self.caches, batch):
            output = self.model(
                self.integers([tokens]),
                position_ids=self.integers([positions]),
                logits_to_keep=self.integers(starts[1:]) - 1,
                use_cache=False,
            )
        for lease in leases:
            lease.publish()
        return list(output.logits[0].argmax(-1).tolist())

    def generate(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        sequences = [list(prompt) for prompt in prompts]
        leases = [self.prefixes.open(prompt) for prompt in prompts]
        for _ in range(count):
            for sequence, lease, token in zip(sequences, leases, self.step(sequences, leases), strict=True):
                sequence.append(token)
                lease.append([token])
        for lease in leases:
            lease.close()
        return [sequence[-count:] for sequence in sequences]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint whose model_type is deepseek_v3")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--max-tokens", type=int, default=32)
    arguments = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    engine = Engine(model.to(arguments.device))
    for tokens in engine.generate(tokenizer(arguments.prompts).input_ids, arguments.max_tokens):
        print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
