"""Checks a traced run against transformers in fp32, block by block.

The reference makes the engine's choices of experts and positions, rounds its cache as the engine does, and
goes on from the engine's output after each block. So no error grows from layer to layer, and a near-tie
cannot move anything. The choices are checked apart, against the reference's own scores. It measures:

error     of a block's output for one token, relative to the output's size
gain      by which a block's outputs are too large or too small, over all tokens or over one expert's
regret    by which the best that was not chosen beats the worst that was, in deviations of the scores
logprob   the error of a reported log-probability, given the engine's last hidden vector
"""

import contextlib
import functools
import json
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import oracle
import oracle_compressed
import torch
import transformers
from deepseek_v4_reference import DeepseekV4, is_v41, round_as_published
from kimi_k3_reference import KimiK3
from parity import AS_IDS
from traces import ALL, FEED_FORWARD, MIXER

MOST_HISTORIES = 12


def round_to_e4m3(x, span):
    """Under the least power of two that fits each `span` elements."""
    parts = x.unflatten(-1, (-1, span))
    scales = (parts.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448).log2().ceil().exp2()
    return ((parts / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


class Rounding:
    """What the cache keeps of each kind of row under a --kv-cache-dtype, with bf16 for `auto`, or
    `float32`."""

    def __init__(self, cache, config):
        fits = (config.get("kv_lora_rank"), config.get("qk_rope_head_dim")) == (512, 64)
        self.rounds_queries, self.v41 = False, is_v41(config)
        is_sparse = "index_topk" in config or "dsa_config" in config
        self.cache = "fp8_ds_mla" if cache == "fp8" and fits and is_sparse else cache

    def heads(self, x):
        if self.cache == "float32":
            return x
        return (
            x.bfloat16().float() if self.cache == "auto" or not x.numel() else round_to_e4m3(x, x.shape[-1])
        )

    def keys(self, keys):
        """Against FP8 keys an indexer's queries are rounded too, in their next product."""
        self.rounds_queries = "fp8" in self.cache
        return self.heads(keys)

    def compressed(self, kind, x):
        """DeepSeek-V4's rows are the publisher's unless the cache is `bfloat16` or `float32`."""
        if self.cache in ("bfloat16", "float32"):
            return x if kind == "query" else x.to(getattr(torch, self.cache)).float()
        return round_as_published(kind, x, self.v41)

    def latent(self, latent, rotated):
        if self.cache == "fp8_ds_mla":
            return round_to_e4m3(latent, 128), rotated.bfloat16().float()
        return self.heads(latent), self.heads(rotated)


def regret(scores, chosen, rivals):
    """For each token. All three have a row for each, and the last two are masks."""
    seen = scores.masked_fill(~(chosen | rivals), torch.nan)
    spread = (seen - seen.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
    best = scores.masked_fill(chosen | ~rivals, -torch.inf).amax(-1)
    return ((best - scores.masked_fill(~chosen, torch.inf).amin(-1)) / spread).nan_to_num(0, torch.inf, 0)


def mask_of(indices, width):
    """Negative indices stand for nothing."""
    columns = indices.where(indices >= 0, width).clamp(max=width)
    return torch.zeros(len(indices), width + 1, dtype=torch.bool).scatter(1, columns, True)[:, :width]


class Replay(torch.overrides.TorchFunctionMode):
    """One pass of the reference over a history. `measures` gets a value for each token, by measure and place,
    and `products` what the gains follow from."""

    def __init__(self, trace, records, config, cache):
        super().__init__()
        self.trace, self.records, self.rounding = trace, records, Rounding(cache, config)
        self.expert_count = config.get("n_routed_experts") or config.get("num_experts")
        self.pool = config.get("index_kpool", 1)  # tokens that the indexer scores as one
        self.measures, self.products = {}, {}
        self.layer = self.block = self.rivals = None

    def table(self, *key):
        table = self.trace.table(key, self.records)
        return None if table is None else torch.as_tensor(table)

    def enter(self, layer, block):
        self.layer, self.block, self.rivals = layer, block, None

    def leave(self, expected):
        """Compares the block's output with the engine's, and returns that."""
        place = f"layer {self.layer} {['mixer', 'feed-forward'][self.block]}"
        output = self.table("output", self.layer, self.block)[:, : expected.shape[-1]].reshape(expected.shape)
        # The last block skips the tokens that nothing reads. A NaN of the engine's would show in a later
        # block.
        dropped = output[..., :1].isnan() & (self.block == FEED_FORWARD)
        output = output.where(~dropped, expected)
        rows = (
            x.masked_fill(dropped, 0).reshape(len(self.records), -1) for x in (output - expected, expected)
        )
        errors, sizes = rows
        squares = sizes.square().sum(1)
        self.measures["error", place] = (
            errors.square().sum(1) / squares.clamp(min=expected.square().sum(-1).mean())
        ).sqrt()
        self.products[place] = torch.stack([(errors * sizes).sum(1), squares], 1)
        experts = self.table("experts", self.layer) if self.block == FEED_FORWARD else None
        for expert in [] if experts is None else experts.unique().tolist():
            self.products[f"{place}, expert {expert}"] = (
                self.products[place] * (experts == expert).any(1)[:, None]
            )
        self.block = None
        return output

    def choose_experts(self, scores, own, is_last):
        """A router takes the best groups first, if it has any, and then the best experts in those."""
        experts = self.table("experts", self.layer)
        known, width = experts[:, :1] >= 0, scores.shape[1]
        if not is_last:
            size = self.expert_count // width
            used = mask_of(experts // size, width)
            taken = (scores + 1e3 * used).topk(own.shape[1]).indices
            self.measures["expert regret", f"layer {self.layer} groups"] = regret(
                scores, mask_of(taken, width), ~used
            )
            self.rivals = used.repeat_interleave(size, 1)
            return taken
        chosen = mask_of(experts, width)
        assert (chosen.sum(1) == own.shape[1])[known[:, 0]].all(), f"layer {self.layer} repeats an expert"
        rivals = torch.ones_like(chosen) if self.rivals is None else self.rivals
        self.measures["expert regret", f"layer {self.layer}"] = regret(scores, chosen, rivals)
        return experts.where(known, own)

    def choose_positions(self, scores, own):
        """A list of the wrong length has an infinite regret."""
        positions, visible = self.table("selection", self.layer), scores > -1e30
        positions = torch.full_like(own, ALL) if positions is None else positions
        chosen = (
            mask_of(positions // self.pool, scores.shape[1]) & visible | (positions[:, :1] == ALL) & visible
        )
        ends = torch.arange(1, len(scores) + 1)
        wanted = visible.sum(1).clamp(max=own.shape[1])
        listed = (positions != -1).sum(1) == wanted * self.pool + ends % self.pool
        is_whole = (chosen.sum(1) == wanted) & (listed | (positions[:, 0] == ALL))
        self.measures["position regret", f"layer {self.layer}"] = regret(scores, chosen, visible).where(
            is_whole, torch.inf
        )
        return (2 * chosen.int() + (~visible).int()).topk(own.shape[1]).indices

    def choose_blocks(self, scores, size, count):
        """DeepSeek-V4.1's candidates, of which the trace shows those that a selection lies in."""
        positions, visible = self.table("selection", self.layer), scores > -1e30
        if positions is None:
            return visible
        used = (mask_of(positions // size, scores.shape[1]) | (positions[:, :1] == ALL)) & visible
        scores = scores.minimum(scores.nan_to_num(0, 0, 0).amax(1, keepdim=True))
        taken = (scores + 1e9 * used).argsort(dim=1, descending=True).argsort(1) < count
        regrets = regret(scores, taken & visible, visible & ~used).where((taken | ~used).all(1), torch.inf)
        self.measures["position regret", f"layer {self.layer} candidates"] = regrets
        return used

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_product = function.__name__ in ("matmul", "__matmul__")
        if self.rounding.rounds_queries and is_product and args[0].ndim > 2:  # a projection has no heads
            args, self.rounding.rounds_queries = (self.rounding.heads(args[0]), *args[1:]), False
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk) or self.block is None:
            return result
        scores = args[0]
        if scores.numel() != len(self.records) * scores.shape[-1] or (
            self.block == FEED_FORWARD and scores.ndim == 3
        ):
            return result  # it scores the groups
        rows, own = scores.reshape(len(self.records), -1), result.indices.reshape(len(self.records), -1)
        if self.block == MIXER:
            indices = self.choose_positions(rows, own)
        else:
            indices = self.choose_experts(rows, own, rows.shape[1] == self.expert_count)
        indices = indices.reshape(result.indices.shape)
        return torch.return_types.topk((scores.gather(-1, indices), indices))


@contextlib.contextmanager
def patched(owner, name, wrap):
    setattr(owner, name, wrap(getattr(owner, name)))
    yield
    delattr(owner, name)


def run_transformers(model, replay, rounding, tokens, stack):
    def watch(layer, block, forward):
        def run(*args, **kwargs):
            replay.enter(layer, block)
            result = forward(*args, **kwargs)
            output = replay.leave(result[0] if isinstance(result, tuple) else result)
            return (output, *result[1:]) if isinstance(result, tuple) else output

        return run

    def round_pools(pool):
        def run(**arguments):
            keys, *rest = pool(**arguments)
            return rounding.keys(keys), *rest

        return run

    cache = transformers.DynamicCache(config=model.config)
    update, update_indexer = cache.update, cache.update_indexer
    if replay.pool == 1:
        cache.update_indexer = lambda keys, *more: update_indexer(rounding.keys(keys), *more)
    if not getattr(model.config, "kv_lora_rank", None):
        cache.update = lambda keys, values, *more: update(rounding.heads(keys), rounding.heads(values), *more)
    for number, layer in enumerate(model.model.layers):
        for block, module in (MIXER, layer.self_attn), (FEED_FORWARD, layer.mlp):
            wrap = functools.partial(watch, number, block)
            stack.enter_context(patched(module, "forward", wrap))
        if replay.pool > 1 and hasattr(layer.self_attn, "indexer"):
            stack.enter_context(patched(layer.self_attn.indexer, "get_pooled_states", round_pools))
        if hasattr(layer.self_attn, "expand_kv"):
            stack.enter_context(
                patched(layer.self_attn, "expand_kv", lambda f: lambda *rows: f(*rounding.latent(*rows)))
            )
    return model(torch.tensor([tokens]), past_key_values=cache).logits[0]


def run_own_reference(model, replay, rounding, tokens, stack):
    def watch(method):
        def run(layer, block, *args):
            replay.enter(layer, block)
            return replay.leave(method(layer, block, *args))

        return run

    stack.enter_context(patched(model, "block", watch))
    hooks = {"stored_rows": rounding.latent, "stored_keys": rounding.keys}
    if isinstance(model, DeepseekV4):
        hooks = {"stored": rounding.compressed, "candidates": replay.choose_blocks}
    for name, hook in hooks.items():
        stack.enter_context(patched(model, name, lambda _, hook=hook: hook))
    return model(torch.tensor([tokens])).logits[0]


class Reply(NamedTuple):
    prompt: list
    tokens: list
    top_logprobs: list  # for each token, {"token_id:N": its log-probability}

    @staticmethod
    def of(prompt, reply):
        choice = reply["choices"][0]
        return Reply(prompt, choice["token_ids"], choice["logprobs"]["top_logprobs"])


def config_of(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("text_config", config)


class Reference:
    def __init__(self, folder, quantization=None, load=None):
        """`load` takes the config and the folder, and makes the model in the oracle's place."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.config = config_of(folder)
        if load:
            self.model = load(self.config, folder)
        elif "compress_ratios" in self.config:
            self.model = oracle_compressed.reference(folder)
        else:
            self.model = oracle.load(self.config, oracle.target_weights(folder, quantization))

    @torch.no_grad()
    def replay(self, trace, records, reply, cache):
        """Measures one history of the reply's prompt and of some of its tokens."""
        tokens = (reply.prompt + reply.tokens)[: len(records)]
        replay = Replay(trace, records, self.config, cache)
        run = run_own_reference if isinstance(self.model, KimiK3 | DeepseekV4) else run_transformers
        with contextlib.ExitStack() as stack, replay:
            logprobs = run(self.model, replay, replay.rounding, tokens, stack).log_softmax(-1)
        errors = replay.measures["logprob", "head"] = torch.zeros(len(tokens))
        for position, top in zip(range(len(reply.prompt) - 1, len(tokens)), reply.top_logprobs, strict=False):
            if records[position] in trace.sampled:
                expected = logprobs[position, [int(name.partition(":")[2]) for name in top]]
                errors[position] = (expected - torch.tensor([*top.values()])).abs().max()
        return replay

    def best_replay(self, trace, tokens, reply, cache, bounds):
        """The trace does not say which copy of a prefix was hit, so this tries those that there were. It
        returns the best, and the number of tokens that were hit."""
        tried = []
        histories = (history for history in trace.histories(tokens) if history[0][-1] in trace.sampled)
        for records, hit in islice(histories, MOST_HISTORIES):
            replay = self.replay(trace, records, reply, cache)
            shares = torch.stack(
                [values[hit:] / bounds[name] for (name, _), values in replay.measures.items()]
            )
            tried.append((shares.nan_to_num(torch.inf).max().item(), replay, hit))
            if tried[-1][0] < 1:
                break
        assert tried, f"the trace has no computation of position {len(tokens) - 1}"
        return min(tried, key=lambda attempt: attempt[0])[1:]

    def replays(self, trace, reply, cache, bounds):
        """One for each time that the request was admitted, since it reported tokens before a preemption
        too."""
        tokens, first = reply.prompt + reply.tokens[:-1], len(reply.prompt) - 1
        while len(tokens) > first:
            replay, hit = self.best_replay(trace, tokens, reply, cache, bounds)
            yield replay, hit
            earlier = [
                p for p in range(first, len(tokens)) if p < hit or replay.records[p] not in trace.sampled
            ]
            tokens = tokens[: max(earlier, default=-1) + 1]

    def compare(self, trace, replies, cache, bounds):
        """The worst value of each measure and where it was, over all tokens that the replies computed."""
        worst, products, count = defaultdict(lambda: (0, "")), defaultdict(int), 0
        for replay, hit in (each for reply in replies for each in self.replays(trace, reply, cache, bounds)):
            count += len(replay.records) - hit
            for (measure, place), values in replay.measures.items():
                value, at = values[hit:].nan_to_num(torch.inf, torch.inf).max(0)
                worst[measure] = max(worst[measure], (value.item(), f"{place}, position {hit + at}"))
            for place, rows in replay.products.items():
                products[place] = products[place] + rows[hit:].sum(0)
        # Few tokens say little about a gain, so each place counts as having four more without an error.
        for place, (product, square) in products.items():
            prior = 4 * products[place.partition(",")[0]][1] / count
            worst["gain"] = max(worst["gain"], ((product / (square + prior)).abs().item(), place))
        return dict(worst)


reference_of = functools.lru_cache(4)(Reference)


def summary(worst):
    return "; ".join(f"{name} {value:.2g} in {place}" for name, (value, place) in worst.items())


def failures(worst, bounds):
    return [
        f"{name} of {value:.2g} in {place}"
        for name, (value, place) in worst.items()
        if not value < bounds[name]
    ]


def converse(server, vocab, longest):
    """Prompts of several lengths at once, and then a next turn of the longest."""
    rng = random.Random(0)

    def ask(prompt):
        return Reply.of(prompt, server.complete(prompt, max_tokens=12, logprobs=5, ignore_eos=True, **AS_IDS))

    prompts = [
        [first, *(rng.randrange(5, vocab) for _ in range(n - 1))]
        for first, n in enumerate([longest, 70, 1], 5)
    ]
    with ThreadPoolExecutor(len(prompts)) as threads:
        replies = list(threads.map(ask, prompts))
    return [*replies, ask(prompts[0] + replies[0].tokens + prompts[1][:20])]
