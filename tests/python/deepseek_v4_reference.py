"""DeepSeek-V4 and V4.1 in plain PyTorch, with their MTP layer and their DSpark drafter, over the published
tensor names. transformers has only V4's decoder, and a test compares the two on that."""

import functools
import itertools
import math
from types import SimpleNamespace

import numpy as np
import torch
from tokenizers import Regex, normalizers
from torch.nn.functional import pad, silu, softplus

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def is_v41(config):
    return config["model_type"].startswith("deepseek_v41")


def round_to_e2m1(x):
    """The codes. Of two that are equally near, the even one."""
    middles = (E2M1[1:] + E2M1[:-1]) / 2
    down, up = (torch.bucketize(x.abs().contiguous(), middles, right=right) for right in (False, True))
    return down.where(down % 2 == 0, up) + 8 * x.signbit()


def e2m1_values(codes):
    return torch.cat([E2M1, -E2M1])[codes.long()]


def round_as_published(kind, x, v41):
    """The values that a row has in the publisher's cache. The kinds are those of DeepseekV4.stored."""
    indexes = kind in ("key", "query")
    if indexes and not v41:
        signs = functools.reduce(
            torch.kron, round(math.log2(x.shape[-1])) * [torch.tensor([[1.0, 1], [1, -1]])]
        )
        x = x @ signs / x.shape[-1] ** 0.5
    in_nvfp4 = v41 and kind == "compressed"
    groups = x.unflatten(-1, (-1, 16 if in_nvfp4 else 32 if v41 or indexes else 64))
    largest = groups.abs().amax(-1, keepdim=True)
    if in_nvfp4:
        scales = (largest.clamp(min=6 * 2**-9) / 6).to(torch.float8_e4m3fn).float()
    else:
        scales = (
            (largest.clamp(min=1e-37) / 6 if indexes else largest.clamp(min=1e-4) / 448).log2().ceil().exp2()
        )
    if indexes or in_nvfp4:
        return (e2m1_values(round_to_e2m1(groups / scales)) * scales).flatten(-2)
    rounded = ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)
    return rounded if v41 else torch.cat([rounded[..., :-64], x[..., -64:].bfloat16().float()], -1)


def token_classes(tokenizer):
    """Engram takes tokens that differ only in case, marks and blanks for one."""
    forms = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    fold = normalizers.Sequence([*forms, normalizers.Replace(Regex(r"[ \t\r\n]+"), " ")]).normalize_str

    def key(token):
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:
            return tokenizer.id_to_token(token)
        return " " if fold(text) == " " else normalizers.Strip().normalize_str(fold(text)) or text

    numbers = {}
    return torch.tensor([numbers.setdefault(key(t), len(numbers)) for t in range(tokenizer.get_vocab_size())])


def engram_primes(config):
    """For each Engram layer, the rows of each of its tables."""
    numbers = itertools.count(config["engram_vocab_size"])
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    tables = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"]
    return {layer: list(itertools.islice(primes, tables)) for layer in config["engram_layer_ids"]}


def frequencies(config, compresses):
    dim, yarn = config["qk_rope_head_dim"], config["rope_scaling"]
    base = config["compress_rope_theta" if compresses else "rope_theta"]
    plain = 1 / base ** (torch.arange(0, dim, 2) / dim)
    if not compresses:
        return plain
    length = yarn["original_max_position_embeddings"] / (2 * math.pi)
    low, high = (dim / 2 * math.log(length / yarn[beta], base) for beta in ("beta_fast", "beta_slow"))
    low, high = max(math.floor(low), 0), min(math.ceil(high), dim - 1)
    return plain.lerp(plain / yarn["factor"], ((torch.arange(dim // 2) - low) / (high - low)).clamp(0, 1))


def turn(x, positions, rates):
    """The last elements of x, [tokens, ..., width], turn in adjacent pairs."""
    angles = (positions[:, None] * rates).reshape(len(x), *[1] * (x.ndim - 2), len(rates))
    kept, pairs = x.tensor_split([-2 * len(rates)], -1)
    even, odd, cos, sin = pairs[..., 0::2], pairs[..., 1::2], angles.cos(), angles.sin()
    return torch.cat(
        [kept, torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)], -1
    )


def remember(step, name, rows):
    """Appends to what earlier steps left under this name, and returns it all."""
    step.cache[name] = torch.cat([step.cache.get(name, rows[:0]), rows])
    return step.cache[name]


class DeepseekV4:
    """Called as a transformers model is. A `step` holds a pass's tokens and what its layers hand on."""

    def __init__(self, config, weights, tokenizer=None):
        self.config, self.weights, self.v41 = config, weights, is_v41(config)
        self.rates = {compresses: frequencies(config, compresses) for compresses in (False, True)}
        if self.v41:
            self.classes, self.primes = token_classes(tokenizer), engram_primes(config)
            assert self.classes.max() + 1 == config["engram_compressed_vocab_size"], self.classes.max() + 1

    def stored(self, kind, rows):
        """What is kept of a "window" row, a "compressed" one, or an indexer's "key" or "query"."""
        return rows

    def operand(self, name, x):
        """The input with which this matrix is multiplied. A test may round it."""
        return x

    def linear(self, name, x):
        return self.operand(name, x) @ self.weights[f"{name}.weight"].T

    def rms(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).rsqrt()

    def norm(self, name, x):
        return self.rms(x) * self.weights[f"{name}.weight"]

    def compress(self, module, x, ratio, step):
        """All whole rows so far, before their rotation."""
        values = remember(step, f"{module}.values", self.linear(f"{module}.wkv", x))
        if ratio == 1:
            return self.norm(f"{module}.norm", values)
        gates = remember(step, f"{module}.gates", self.linear(f"{module}.wgate", x))
        count = len(values) // ratio
        values, gates = (y[: count * ratio].unflatten(0, (count, ratio)) for y in (values, gates))
        if not self.v41:
            gates = gates + self.weights[f"{module}.ape"]
        if ratio == 4:

            def overlap(y, absent):
                first, second = y.chunk(2, 2)
                return torch.cat([pad(first, (0, 0, 0, 0, 1, 0), value=absent)[:-1], second], 1)

            values, gates = overlap(values, 0), overlap(gates, -torch.inf)
        return self.norm(f"{module}.norm", (values * gates.softmax(1)).sum(1))

    def make_rows(self, module, x, ratio, step):
        def placed(kind, rows):
            return self.stored(kind, turn(rows, ratio * torch.arange(len(rows)), self.rates[True]))

        latents = self.compress(f"{module}.compressor", x, ratio, step)
        step.rows = placed("compressed", latents)
        if self.v41:
            keys = self.norm(f"{module}.indexer.k_norm", self.linear(f"{module}.indexer.wk", latents))
            step.keys = placed("key", keys)
        elif ratio == 4:
            step.keys = placed("key", self.compress(f"{module}.indexer.compressor", x, ratio, step))

    def candidates(self, block_scores, size, count):
        """The blocks that later indexers choose within."""
        best = block_scores.argsort(dim=1, descending=True, stable=True)
        return best.argsort(1) < count

    def select(self, layer, module, x, latent, visible, step):
        if not visible.numel():
            return visible
        queries = self.linear(f"{module}.wq_b", latent).unflatten(1, (self.config["index_n_heads"], -1))
        queries = self.stored("query", turn(queries, step.positions, self.rates[True]))
        scores = (self.linear(f"{module}.weights_proj", x)[:, None] @ (queries @ step.keys.T).relu())[:, 0]
        scores = scores.masked_fill(~visible, -torch.inf)
        source, size = (self.config.get(f"candidate_{key}") for key in ("source_layer_id", "block_size"))
        if layer == source:
            blocks = pad(scores, (0, -scores.shape[1] % size), value=-torch.inf).unflatten(1, (-1, size))
            newest = (visible.sum(1, keepdim=True) - 1) // size == torch.arange(blocks.shape[1])
            step.block_scores = blocks.amax(2).masked_fill(newest, torch.inf)
        elif source is not None and layer > source:
            kept = self.candidates(
                step.block_scores, size, self.config["candidate_topk_blocks"]
            ).repeat_interleave(size, 1)
            scores = scores.masked_fill(~kept[:, : scores.shape[1]], -torch.inf)
        best = scores.topk(min(self.config["index_topk"], scores.shape[1])).indices
        return torch.zeros_like(visible).scatter(1, best, True) & visible

    def window_rows(self, module, x, positions, compresses=False):
        rows = self.norm(f"{module}.kv_norm", self.linear(f"{module}.wkv", x))
        return self.stored("window", turn(rows, positions, self.rates[compresses]))

    def attention(self, layer, module, x, step):
        config, positions = self.config, step.positions
        ratio = 0 if layer is None else config["compress_ratios"][layer]
        latent = self.norm(f"{module}.q_norm", self.linear(f"{module}.wq_a", x))
        queries = self.linear(f"{module}.wq_b", latent).unflatten(1, (config["num_attention_heads"], -1))
        queries = turn(queries if self.v41 else self.rms(queries), positions, self.rates[ratio > 0])
        rows = remember(step, module, self.window_rows(module, x, positions, ratio > 0))
        ages = positions[:, None] - torch.arange(len(rows))
        seen = (ages >= 0) & (ages < config["sliding_window"])
        if step.is_draft_block:
            seen = (ages[:1] <= config["sliding_window"]).expand_as(ages)
        if ratio and (not self.v41 or layer in config["kv_source_layer_ids"]):
            self.make_rows(module, x, ratio, step)
        if ratio:
            visible = torch.arange(len(step.rows)) < (positions[:, None] + 1) // ratio
            if layer in config["index_source_layer_ids"] if self.v41 else ratio == 4:
                step.chosen = self.select(layer, f"{module}.indexer", x, latent, visible, step)
            rows = torch.cat([rows, step.rows])
            seen = torch.cat([seen, visible if ratio == 128 else step.chosen], 1)
        scores = (queries @ rows.T / rows.shape[1] ** 0.5).masked_fill(~seen[:, None], -torch.inf)
        sinks = self.weights[f"{module}.attn_sink"].expand(len(x), -1)[..., None]
        heads = torch.cat([scores, sinks], 2).softmax(2)[..., :-1] @ rows
        groups = turn(heads, -positions, self.rates[ratio > 0]).reshape(len(x), config["o_groups"], -1)
        down = self.weights[f"{module}.wo_a.weight"].unflatten(0, (config["o_groups"], -1))
        groups = torch.einsum("tgi,goi->tgo", self.operand(f"{module}.wo_a", groups), down)
        return self.linear(f"{module}.wo_b", groups.flatten(1))

    def mlp(self, module, x):
        limit = self.config["swiglu_limit"]
        gate, up = self.linear(f"{module}.w1", x), self.linear(f"{module}.w3", x)
        return self.linear(f"{module}.w2", silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))

    def experts(self, module, x, step):
        scores = softplus(self.linear(f"{module}.gate", x)).sqrt()
        if f"{module}.gate.tid2eid" in self.weights:
            chosen = self.weights[f"{module}.gate.tid2eid"][step.ids].long()
        else:
            count = self.config["num_experts_per_tok"]
            count = self.config.get("dspark_num_experts_per_tok", count) if step.is_draft_block else count
            chosen = (scores + self.weights[f"{module}.gate.bias"]).topk(count).indices
        shares = torch.zeros_like(scores).scatter_add(1, chosen, scores.gather(1, chosen))
        shares *= self.config["routed_scaling_factor"] / shares.sum(1, keepdim=True)
        routed = (shares[:, e, None] * self.mlp(f"{module}.experts.{e}", x) for e in chosen.unique().tolist())
        return sum(routed, self.mlp(f"{module}.shared_experts", x))

    def mixing(self, name, streams):
        """The gains with which a block reads the streams and writes to them, and how they mix."""
        count, floor = self.config["hc_mult"], self.config["hc_eps"]
        fn, base, scale = (self.weights[f"{name}_{part}"] for part in ("fn", "base", "scale"))
        logits = self.rms(streams.flatten(1)) @ fn.T * scale[(torch.arange(len(fn)) // count).clamp(max=2)]
        pre, post, mix = (logits + base).tensor_split([count, 2 * count], 1)
        mix = mix.unflatten(1, (mix.shape[1] // count, count)).softmax(2) + floor
        for dim in [1, *[2, 1] * (self.config["hc_sinkhorn_iters"] - 1)]:
            mix = mix / (mix.sum(dim, keepdim=True) + floor)
        return pre.sigmoid() + floor, 2 * post.sigmoid(), mix

    def engram(self, layer, module, streams, step):
        config, longest, heads = (
            self.config,
            self.config["engram_max_ngram_size"],
            self.config["engram_n_heads"],
        )
        bound = (2**63 - 1) // config["engram_compressed_vocab_size"] // 2
        multipliers = 2 * np.random.default_rng(10007 * layer).integers(0, bound, longest, np.int64) + 1
        ids = pad(step.cache["ids"], (longest, 0), value=config["engram_pad_token_id"])
        terms = [
            self.classes[ids[longest + step.positions - age]] * m
            for age, m in enumerate(multipliers.tolist())
        ]
        hashes = torch.stack([*itertools.accumulate(terms, torch.bitwise_xor)][1:], 1)
        primes = torch.tensor(self.primes[layer])
        rows = hashes.repeat_interleave(heads, 1) % primes + primes.cumsum(0) - primes
        projected = self.linear(f"{module}.wkv", self.weights[f"{module}.embed.weight"][rows].flatten(1))
        keys, value = projected.unflatten(1, (-1, streams.shape[2])).tensor_split([-1], 1)
        gains = self.weights[f"{module}.q_weight"] * self.weights[f"{module}.k_weight"]
        z = (self.rms(streams) * gains * self.rms(keys)).sum(2, keepdim=True) / streams.shape[2] ** 0.5
        return streams + value * (z.sign() * z.abs().clamp(min=1e-6).sqrt()).sigmoid()

    def block(self, layer, index, name, x, step):
        """What a layer's first or second block adds. A drafter's layers have no number."""
        if index == 0:
            return self.attention(layer, f"{name}.attn", self.norm(f"{name}.attn_norm", x), step)
        return self.experts(f"{name}.ffn", self.norm(f"{name}.ffn_norm", x), step)

    def layer(self, layer, name, streams, step):
        if layer in self.config.get("engram_layer_ids", ()):
            streams = self.engram(layer, f"{name}.engram", streams, step)
        for index, kind in enumerate(("attn", "ffn")):
            pre, post, mix = self.mixing(f"{name}.hc_{kind}", streams)
            if self.v41:
                pre, step.pre = step.pre, pre
            output = self.block(layer, index, name, (pre[..., None] * streams).sum(1), step)
            streams = post[..., None] * output[:, None] + mix.transpose(1, 2) @ streams
        return streams

    def logits(self, prefix, streams, step):
        pre = step.pre if self.v41 else self.mixing(f"{prefix}hc_head", streams)[0]
        return self.linear("head", self.norm(f"{prefix}norm", (pre[..., None] * streams).sum(1)))

    def begin(self, ids, cache, is_draft_block=False):
        """A step of these tokens, and their embeddings in every stream."""
        count = self.config["hc_mult"]
        step = SimpleNamespace(ids=ids, cache=cache, is_draft_block=is_draft_block, pre=torch.eye(count)[:1])
        step.positions = torch.arange(len(remember(step, "ids", ids)))[-len(ids) :]
        return step, self.weights["embed.weight"][ids][:, None].expand(-1, count, -1)

    def __call__(self, input_ids, past_key_values=None, use_cache=True, logits_to_keep=0):
        step, *streams = self.begin(input_ids[0], past_key_values or {})
        for layer in range(self.config["num_hidden_layers"]):
            streams.append(self.layer(layer, f"layers.{layer}", streams[-1], step))
        logits = self.logits("", streams[-1], step)[None, -logits_to_keep:]
        return SimpleNamespace(logits=logits, past_key_values=step.cache, streams=streams)

    def mtp_drafts(self, tokens, streams, count):
        """The logits of greedy draft tokens after `tokens`. `streams` are the target's, but the last."""
        ids, hidden, cache = torch.tensor(tokens[1:]), streams[-1], {}
        for _ in range(count):
            step, embedded = self.begin(ids, cache)
            inputs = self.linear("mtp.0.e_proj", self.norm("mtp.0.enorm", embedded))
            inputs = inputs + self.linear("mtp.0.h_proj", self.norm("mtp.0.hnorm", hidden))
            hidden = self.layer(None, "mtp.0", inputs, step)[-1:]
            logits = self.logits("mtp.0.", hidden, step)
            ids = logits.argmax(1)
            yield logits[0]

    def dspark_drafts(self, tokens, streams, count):
        """As mtp_drafts. V4's layer ids name outputs, and V4.1's inputs."""
        config, stages = (
            self.config,
            [f"mtp.{i}" for i in range(9) if f"mtp.{i}.attn_norm.weight" in self.weights],
        )
        means = [streams[layer + (not self.v41)].mean(1) for layer in config["dspark_target_layer_ids"]]
        context = self.norm("mtp.0.main_norm", self.linear("mtp.0.main_proj", torch.cat(means, 1)))
        positions, cache = torch.arange(len(context)), {"ids": torch.tensor(tokens[:-1])}
        cache |= {f"{stage}.attn": self.window_rows(f"{stage}.attn", context, positions) for stage in stages}
        ids = torch.tensor([tokens[-1], *(count - 1) * [config["dspark_noise_token_id"]]])
        step, hidden = self.begin(ids, cache, is_draft_block=True)
        for stage in stages:
            hidden = self.layer(None, stage, hidden, step)
        embed, head = (f"{stages[-1]}.markov_head.{name}" for name in markov_names(config))
        token = tokens[-1]
        for logits in self.logits(f"{stages[-1]}.", hidden, step):
            logits = logits + self.linear(head, self.weights[f"{embed}.weight"][token])
            token = logits.argmax()
            yield logits


def markov_names(config):
    return ("embed", "head") if is_v41(config) else ("markov_w1", "markov_w2")
