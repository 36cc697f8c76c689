"""Kimi K3's language model in plain PyTorch, as its publisher's modeling_kimi_linear.py defines it.

No release of transformers has it. This works on one sequence, on tensors under their published names.
"""

from types import SimpleNamespace

import torch
from torch.nn.functional import layer_norm, silu, softplus


def latent_epsilon(config):
    """Of MLA's two inner norms. K3's published code fixes it. K3.1 has only vLLM's and SGLang's code."""
    return config["rms_norm_eps"] if "dsa_config" in config else 1e-6


def is_recurrent(config, layer):
    return layer + 1 in config["linear_attn_config"]["kda_layers"]


def kda_shapes(config):
    kda, hidden = config["linear_attn_config"], config["hidden_size"]
    heads, dim = kda["num_heads"], kda["head_dim"]
    shapes = {f"{x}_proj.weight": (heads * dim, hidden) for x in "qkvg"}
    shapes |= {f"{x}_conv1d.weight": (heads * dim, 1, kda["short_conv_kernel_size"]) for x in "qkv"}
    shapes |= {"f_a_proj.weight": (dim, hidden), "f_b_proj.weight": (heads * dim, dim)}
    shapes |= {"A_log": (dim,), "dt_bias": (heads * dim,)}  # the published A_log is longer than the heads
    shapes |= {"b_proj.weight": (heads, hidden), "o_norm.weight": (dim,)}
    return shapes | {"o_proj.weight": (hidden, heads * dim)}


def mla_shapes(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    rank, latent = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    shapes = dict(q_a_proj=(rank, hidden), q_a_layernorm=(rank,), q_b_proj=(heads * (nope + rope), rank))
    shapes |= dict(kv_a_proj_with_mqa=(latent + rope, hidden), kv_a_layernorm=(latent,))
    shapes |= dict(kv_b_proj=(heads * (nope + value), latent))
    shapes |= dict(g_proj=(heads * value, hidden), o_proj=(hidden, heads * value))
    if "dsa_config" not in config:
        return {f"{name}.weight": shape for name, shape in shapes.items()}
    count, dim = config["dsa_config"]["index_num_heads"], config["dsa_config"]["index_head_dim"]
    shapes |= within(
        "indexer",
        dict(wq_b=(count * dim, rank), wk=(dim, hidden), weights_proj=(count, hidden), k_norm=(dim,)),
    )
    return {f"{name}.weight": shape for name, shape in shapes.items()} | {"indexer.k_norm.bias": (dim,)}


def mlp_shapes(outer, inner, names=("gate_proj", "up_proj", "down_proj")):
    return dict(
        zip((f"{name}.weight" for name in names), 2 * [(inner, outer)] + [(outer, inner)], strict=True)
    )


def within(module, shapes):
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def expert_shapes(config):
    hidden, latent = config["hidden_size"], config["routed_expert_hidden_size"]
    count, width = config["num_experts"], config["moe_intermediate_size"]
    shapes = {"gate.weight": (count, hidden), "gate.e_score_correction_bias": (count,)}
    shapes |= {"routed_expert_down_proj.weight": (latent, hidden), "routed_expert_norm.weight": (latent,)}
    shapes |= {"routed_expert_up_proj.weight": (hidden, latent)}
    for expert in range(count):
        shapes |= within(f"experts.{expert}", mlp_shapes(latent, width, ("w1", "w3", "w2")))
    return shapes | within("shared_experts", mlp_shapes(hidden, config["num_shared_experts"] * width))


def tensor_shapes(config):
    """Every tensor of the language model, by name."""
    hidden = config["hidden_size"]

    def mixer(name, norm):
        return {f"{name}_proj.weight": (1, hidden)} | {
            f"{n}.weight": (hidden,) for n in (f"{name}_norm", norm)
        }

    shapes = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (config["vocab_size"], hidden))
    shapes |= within("model", mixer("output_attn_res", "norm"))
    for layer in range(config["num_hidden_layers"]):
        own = mixer("self_attention_res", "input_layernorm") | mixer("mlp_res", "post_attention_layernorm")
        own |= within("self_attn", (kda_shapes if is_recurrent(config, layer) else mla_shapes)(config))
        if layer < config["first_k_dense_replace"]:
            own |= within("mlp", mlp_shapes(hidden, config["intermediate_size"]))
        else:
            own |= within("block_sparse_moe", expert_shapes(config))
        shapes |= within(f"model.layers.{layer}", own)
    return shapes


class KimiK3:
    """It is called as a model of transformers is. Each of `hidden_states` is a sum that is open when a layer,
    or last the head, begins, and each of `mixes` is what that layer then reads."""

    def __init__(self, config, weights):
        assert {name: tensor.shape for name, tensor in weights.items()} == tensor_shapes(config)
        self.config, self.weights = config, weights

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, name, x, epsilon=None):
        gain = self.weights[f"{name}.weight"]
        return torch.rms_norm(x, gain.shape, gain, epsilon or self.config["rms_norm_eps"])

    def mix(self, name, sums):
        sums = torch.stack(sums)
        return (self.linear(f"{name}_proj", self.norm(f"{name}_norm", sums)).softmax(0) * sums).sum(0)

    def mlp(self, module, x, names=("gate_proj", "up_proj", "down_proj")):
        gate, up = (self.linear(f"{module}.{name}", x) for name in names[:2])
        bound = self.config["activation_situ_beta"]
        if up_bound := self.config.get("activation_situ_linear_beta"):
            up = up_bound * (up / up_bound).tanh()
        return self.linear(f"{module}.{names[2]}", bound * (gate / bound).tanh() * gate.sigmoid() * up)

    def experts(self, module, x):
        scores = self.linear(f"{module}.gate", x).sigmoid()
        biased = scores + self.weights[f"{module}.gate.e_score_correction_bias"]
        chosen = biased.topk(self.config["num_experts_per_token"]).indices
        shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        shares *= self.config["routed_scaling_factor"] / shares.sum(1, keepdim=True)
        latent = self.linear(f"{module}.routed_expert_down_proj", x)
        routed = sum(
            shares[:, e, None] * self.mlp(f"{module}.experts.{e}", latent, ("w1", "w3", "w2"))
            for e in chosen.unique().tolist()
        )
        routed = self.linear(
            f"{module}.routed_expert_up_proj", self.norm(f"{module}.routed_expert_norm", routed)
        )
        return routed + self.mlp(f"{module}.shared_experts", x)

    def stored_rows(self, latent, unrotated):
        """What the cache keeps of them. A test may round these, and the indexer's keys."""
        return latent, unrotated

    def stored_keys(self, keys):
        return keys

    def unselected(self, module, x, rank, cache, future):
        """Kimi K3.1's indexer is DeepSeek V3.2's without rotation, and with the model's epsilon."""
        dsa = self.config["dsa_config"]
        keys = self.linear(f"{module}.wk", x)
        gain, bias = (self.weights[f"{module}.k_norm.{part}"] for part in ("weight", "bias"))
        keys = self.stored_keys(layer_norm(keys, gain.shape, gain, bias, self.config["rms_norm_eps"]))
        keys = cache[module] = torch.cat([cache.get(module, keys[:0]), keys])
        queries = self.linear(f"{module}.wq_b", rank).unflatten(1, (dsa["index_num_heads"], -1))
        scores = torch.einsum(
            "qh,qhk->qk", self.linear(f"{module}.weights_proj", x), (queries @ keys.T).relu()
        )
        best = scores.masked_fill(future, -torch.inf).topk(min(dsa["index_topk"], len(keys))).indices
        return torch.ones_like(future).scatter(1, best, False)

    def mla(self, module, x, cache):
        heads, nope = self.config["num_attention_heads"], self.config["qk_nope_head_dim"]
        epsilon = latent_epsilon(self.config)
        rank = self.norm(f"{module}.q_a_layernorm", self.linear(f"{module}.q_a_proj", x), epsilon)
        queries = self.linear(f"{module}.q_b_proj", rank).unflatten(1, (heads, -1))
        split = [self.config["kv_lora_rank"]]
        latent, unrotated = self.linear(f"{module}.kv_a_proj_with_mqa", x).tensor_split(split, 1)
        rows = torch.cat(
            self.stored_rows(self.norm(f"{module}.kv_a_layernorm", latent, epsilon), unrotated), 1
        )
        rows = cache[module] = torch.cat([cache.get(module, rows[:0]), rows])
        latent, unrotated = rows.tensor_split(split, 1)
        keys, values = (
            self.linear(f"{module}.kv_b_proj", latent).unflatten(1, (heads, -1)).tensor_split([nope], 2)
        )
        keys = torch.cat([keys, unrotated[:, None].expand(-1, heads, -1)], 2)
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / keys.shape[2] ** 0.5
        unseen = torch.ones(len(x), len(rows), dtype=torch.bool).triu(len(rows) - len(x) + 1)
        if "dsa_config" in self.config:
            unseen = unseen | self.unselected(f"{module}.indexer", x, rank, cache, unseen)
        mixed = torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(2), values)
        return self.linear(
            f"{module}.o_proj", mixed.flatten(1) * self.linear(f"{module}.g_proj", x).sigmoid()
        )

    def convolve(self, name, x, cache):
        taps, inputs = self.weights[f"{name}_conv1d.weight"], self.linear(f"{name}_proj", x)
        inputs = torch.cat([cache.get(name, torch.zeros(taps.shape[2] - 1, len(taps))), inputs])
        cache[name] = inputs[len(x) :]
        return silu((inputs.unfold(0, taps.shape[2], 1) * taps[:, 0]).sum(2))

    def kda(self, module, x, cache):
        kda = self.config["linear_attn_config"]
        heads, dim = shape = kda["num_heads"], kda["head_dim"]
        q, k, v = (self.convolve(f"{module}.{part}", x, cache).unflatten(1, shape) for part in "qkv")
        q, k = (y * (y.square().sum(2, keepdim=True) + 1e-6).rsqrt() for y in (q, k))
        raw = self.linear(f"{module}.f_b_proj", self.linear(f"{module}.f_a_proj", x))
        raw = (raw + self.weights[f"{module}.dt_bias"]).unflatten(1, shape)
        rate, floor = self.weights[f"{module}.A_log"][:heads, None].exp(), kda.get("gate_lower_bound")
        decays = (floor * (rate * raw).sigmoid() if floor else -rate * softplus(raw)).exp()
        writes = self.linear(f"{module}.b_proj", x).sigmoid()[..., None] * k
        state, reads = cache.get(module, torch.zeros(heads, dim, dim)), []
        rows = (y[:, :, None] for y in (q / dim**0.5, k, v))
        for query, key, value, decay, write in zip(*rows, decays[..., None], writes[..., None], strict=True):
            state = state * decay
            state.addcmul_(write, value.baddbmm(key, state, alpha=-1))
            reads.append(query.bmm(state))
        cache[module] = state
        normed = self.norm(f"{module}.o_norm", torch.stack(reads)).flatten(1)
        return self.linear(f"{module}.o_proj", normed * self.linear(f"{module}.g_proj", x).sigmoid())

    def block(self, layer, index, mixed, cache):
        """What a layer's first or second block adds."""
        name = f"model.layers.{layer}"
        if index == 0:
            attend = self.kda if is_recurrent(self.config, layer) else self.mla
            return attend(f"{name}.self_attn", self.norm(f"{name}.input_layernorm", mixed), cache)
        x = self.norm(f"{name}.post_attention_layernorm", mixed)
        dense = layer < self.config["first_k_dense_replace"]
        return self.mlp(f"{name}.mlp", x) if dense else self.experts(f"{name}.block_sparse_moe", x)

    def __call__(self, input_ids, past_key_values=None, use_cache=True, logits_to_keep=0):
        config, cache = self.config, past_key_values or {}
        closed, opened = [], self.weights["model.embed_tokens.weight"][input_ids[0]]
        sums, mixes = [], []
        for layer in range(config["num_hidden_layers"]):
            name = f"model.layers.{layer}"
            sums.append(opened)
            mixes.append(self.mix(f"{name}.self_attention_res", [*closed, opened]))
            if layer % config["attn_res_block_size"] == 0:
                closed, opened = [*closed, opened], 0
            opened = opened + self.block(layer, 0, mixes[-1], cache)
            opened = opened + self.block(layer, 1, self.mix(f"{name}.mlp_res", [*closed, opened]), cache)
        sums.append(opened)
        mixes.append(self.mix("model.output_attn_res", [*closed, opened]))
        return SimpleNamespace(
            logits=self.linear("lm_head", self.norm("model.norm", mixes[-1][-logits_to_keep:]))[None],
            past_key_values=cache if use_cache else None,
            hidden_states=[x[None] for x in sums],
            mixes=[x[None] for x in mixes],
        )
