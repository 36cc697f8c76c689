"""Any mix of features gives the answers of a plain run on one rank, and keeps its cache hits."""

import collections
import contextlib
import functools
import itertools
import json
import math
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import oracle_models
import pytest
from bounds import FLOAT32, bounds_of
from parity import AS_IDS, TOLERANCE, counters, drafting, least_memory
from redis_server import RedisServer
from traces import Trace

pytestmark = pytest.mark.device
OPTIONS = {
    "family": ["dense", "sparse", "hybrid", "k3", "gqa", "windows", "compressed"],
    "model": [0, 1],  # of the family
    "ranks": ["-tp 1", "-tp 2", "-tp 2 -dcp 2", "-pp 2", "-tp 2 -ep", "-tp 2 -pp 2", "-dp 2 -ep"],
    "interleave": [1, 16],
    "page": [2, 16, 64],
    "chunk": [23, 64, 512],
    "memory": ["ample", "tight"],
    "drafter": ["none", "mtp", "ngram", "draft_model", "dspark"],
    "pool": ["none", "host", "file", "redis"],
    "cancellations": ["none", "some"],
    "weights": ["none", "fp8", "int8", "int4"],  # the --quantization
    "replies": ["free", "constrained"],
}
MODELS = {
    "dense": ["glm4_moe_lite", "minicpm3"],
    "sparse": ["glm_moe_dsa", "hy_v4"],
    "hybrid": ["kimi_linear", "glm5_next"],
    "k3": ["kimi_k3", "kimi_k31"],
    "gqa": ["qwen2-odd", "glm4_moe"],
    "windows": ["qwen3-windows", "qwen2-windows"],
    "compressed": ["deepseek_v4", "deepseek_v41"],
}
# These take a model's place where a drafter should really predict.
PREDICTING = {"glm4_moe_lite": "dense-mtp", "glm_moe_dsa": "sparse-mtp", "kimi_linear": "hybrid-mtp"}
PREDICTING |= {"glm5_next": "pooled-mtp", "glm4_moe": "gqa-mtp", "deepseek_v4": "compressed-mtp"}
WITH_STATES = ["hybrid", "k3", "compressed"]
INVARIANT_FORMATS = ["float32/auto", "bfloat16/auto", "bfloat16/fp8"]  # --dtype and --kv-cache-dtype
MAX_LENGTH, CONVERSATIONS = 352, 3
LETTERS = {
    "type": "json_schema",
    "json_schema": {"name": "a", "schema": {"type": "string", "pattern": "^[a-m]{99}$"}},
}


def model_of(mix):
    name = MODELS[mix["family"]][mix["model"]]
    return PREDICTING.get(name, name) if mix["drafter"] in ("mtp", "dspark") else name


def is_possible(mix):
    """The experts of Kimi K3 and DeepSeek-V4 are in MXFP4 already."""
    name = model_of(mix)
    config = (oracle_models.MODELS | oracle_models.PREDICTING)[name]["config"]
    return (
        mix["page"] % mix["interleave"] == 0
        and (mix["drafter"] != "mtp" or name in oracle_models.PREDICTING)
        and (mix["drafter"] != "dspark" or f"{name}-dspark" in oracle_models.DSPARKS)
        and ("-ep" not in mix["ranks"] or "moe_intermediate_size" in config)
        and ("-dcp" not in mix["ranks"] or "kv_lora_rank" in config or config["num_key_value_heads"] == 1)
        and (mix["weights"] == "none" or name not in ["kimi_k3", *oracle_models.COMPRESSED])
    )


def draw_mix(rng):
    while not is_possible(mix := {name: rng.choice(choices) for name, choices in OPTIONS.items()}):
        continue
    return mix


def pairs_of(mix):
    return set(itertools.combinations(mix.items(), 2))


@functools.cache
def every_pair():
    """Few mixes that between them have every pair of choices that can go together."""
    rng, chosen = random.Random(0), []
    candidates = [(mix, pairs_of(mix)) for mix in (draw_mix(rng) for _ in range(2000))]
    missing = set().union(*(pairs for _, pairs in candidates))
    while missing:
        mix, pairs = max(candidates, key=lambda candidate: len(candidate[1] & missing))
        chosen.append(mix)
        missing -= pairs
    return chosen


def every_invariant_pair():
    """A GPU raises smaller pages to 64 under --batch-invariant, so the formats take their place. There is one
    mix for each family in each layout. Their other choices change until no pair is missing."""
    rng = random.Random(0)
    variants = [
        mix | {"page": 64, "formats": formats} for mix in every_pair() for formats in INVARIANT_FORMATS
    ]
    wanted = sorted(set().union(*map(pairs_of, variants)), key=str)
    mixes = list({(mix["family"], mix["ranks"]): mix for mix in variants}.values())
    counts = collections.Counter(pair for mix in mixes for pair in pairs_of(mix))

    def loss(change):
        old, new = pairs_of(mixes[change[0]]), pairs_of(change[1])
        return sum(counts[pair] == 1 for pair in old - new) - sum(not counts[pair] for pair in new - old)

    for _ in range(5000):
        if not (missing := [pair for pair in wanted if not counts[pair]]):
            return mixes
        choices = {"model": rng.choice(OPTIONS["model"])} | dict(rng.choice(missing))
        changes = [
            (i, new)
            for i, mix in enumerate(mixes)
            if is_possible(new := mix | choices)
            and (new["family"], new["ranks"]) == (mix["family"], mix["ranks"])
        ]
        if changes:
            i, new = min(rng.sample(changes, len(changes)), key=loss)
            counts.subtract(pairs_of(mixes[i]))
            counts.update(pairs_of(new))
            mixes[i] = new
    raise AssertionError(f"no mix has {missing}")


# On a GPU the narrow formats have their own kernels, and run every mix.
NARROW_ON_THE_CPU = [
    dict(zip(OPTIONS, choices, strict=True))
    for choices in [
        ("dense", 0, "-tp 1", 1, 16, 64, "tight", "mtp", "file", "some", "int4", "constrained"),
        ("sparse", 0, "-tp 1", 1, 64, 512, "ample", "dspark", "host", "none", "fp8", "free"),
        ("hybrid", 1, "-tp 1", 1, 2, 23, "ample", "mtp", "file", "none", "none", "free"),
    ]
]


def mixes_for(test, config):
    exhaustive, on_cpu = config.getoption("--exhaustive"), config.getoption("--device") == "cpu"
    if test is test_in_bfloat16_and_fp8:
        return NARROW_ON_THE_CPU if on_cpu and not exhaustive else every_pair()
    drawn = (draw_mix(random.Random(seed)) for seed in itertools.count())
    if exhaustive:
        return list(itertools.islice(drawn, 1000))
    if test is test_in_float32:
        return every_pair()
    if on_cpu:  # one for each family; test_batch_invariant.py has several ranks
        last = {mix["family"]: mix | {"ranks": "-tp 1"} for mix in every_pair()}
        return [mix | {"memory": "tight" if family == "hybrid" else "ample"} for family, mix in last.items()]
    return every_invariant_pair()


def pytest_generate_tests(metafunc):
    if "mix" in metafunc.fixturenames:
        mixes = mixes_for(metafunc.function, metafunc.config)
        metafunc.parametrize("mix", mixes, ids=lambda mix: ",".join(map(str, mix.values())).replace(" ", ""))


def max_length_of(mix):
    """With blocks of 64, a page of DeepSeek-V4's covers 256 tokens. A request of MAX_LENGTH would grow by no
    more than admission keeps back for it, and so never preempt."""
    is_coarse = (mix["family"], mix["model"], mix["page"], mix["memory"]) == ("compressed", 0, 64, "tight")
    return 4 * MAX_LENGTH if is_coarse else MAX_LENGTH


def flags_of(mix, oracle, stack, tmp_path):
    flags = [
        *mix["ranks"].split(),
        "--cp-kv-cache-interleave-size",
        mix["interleave"],
        "--block-size",
        mix["page"],
    ]
    flags += ["--max-num-batched-tokens", mix["chunk"], "--max-model-len", max_length_of(mix), "--threads", 1]
    drafters = {"draft_model": "qwen2-odd", "dspark": f"{model_of(mix)}-dspark"}
    if mix["drafter"] in drafters:
        flags += drafting(mix["drafter"], model=str(oracle / drafters[mix["drafter"]]))
    elif mix["drafter"] == "ngram":
        flags += drafting("ngram", prompt_lookup_min=1)
    elif mix["drafter"] == "mtp":
        flags += drafting("mtp")
    if mix["pool"] == "host":
        flags += ["--kv-offloading-size", 0.25]
    elif mix["pool"] != "none":
        flags += [
            "--kv-pool",
            f"file://{tmp_path}" if mix["pool"] == "file" else stack.enter_context(RedisServer()).url,
        ]
    return flags


def tight_memory(mix, build_dir, model, flags, tmp_path):
    """Room for one and a half requests. With a pool, a window is as long as a chunk."""
    if mix["family"] == "compressed":  # whose pages are not of --block-size tokens
        return least_memory(build_dir, model, flags) * 3 // 2
    command = [
        build_dir / "latens",
        "plan",
        model,
        "--device-memory",
        8,
        *flags,
        "--output-json",
        tmp_path / "plan",
    ]
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    plan = json.loads((tmp_path / "plan").read_text())
    rows = MAX_LENGTH * plan["cache_bytes"] / plan["cache_tokens"]
    window = MAX_LENGTH if mix["pool"] != "none" else 2 * plan["window_tokens"] + 2 * mix["page"]
    in_windows = window + 2 * mix["page"]
    page = max(mix["page"] * plan["token_bytes"], 512)  # of which a state uses whole runs of 512 bytes
    state = math.ceil(plan["state_bytes"] / (page // 512 * 512)) * page
    return int(1.5 * (rows + in_windows * plan["window_bytes"]) + 6 * state + 2 * page)


class Reply(NamedTuple):
    prompt: list
    tokens: list
    top_logprobs: list  # of each token, with its own among them
    is_greedy: bool  # no bias or constraint has steered it


class Player:
    """Sends a mix's requests, and keeps their replies."""

    def __init__(self, server, mix):
        self.server, self.mix, self.replies = server, mix, []
        self.lost = int(mix["drafter"] == "mtp" and mix["family"] not in WITH_STATES)

    def ask(self, prompts, **fields):
        """Returns the choices, and the tokens that were hit."""
        reply = self.server.complete(prompts, **{"logprobs": 1, "ignore_eos": True} | AS_IDS | fields)
        is_greedy = not {"logit_bias", "response_format"} & fields.keys()
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            self.replies.append(
                Reply(prompt, choice["token_ids"], choice["logprobs"]["top_logprobs"], is_greedy)
            )
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def settle(self):
        self.server.wait_for_metric("latens:kv_cache_pages_in_use", 0)
        if self.mix["pool"] != "none":
            self.server.settle_pool()


class Conversation:
    """Starts on either side of the pool's chunk of 256, goes on twice, and then resends its last prompt."""

    def __init__(self, player, rng, number):
        self.player, self.rng, self.salt = player, rng, f"user {number}"
        self.is_constrained = player.mix["replies"] == "constrained" and number > 0
        self.prompt, self.promised = [62 + number, *self.tokens(rng.choice([0, 39, 249, 256]))], 0

    def tokens(self, count):
        return [self.rng.randrange(5, 60) for _ in range(count)]

    def interrupt(self):
        """A request that parts from this conversation, and leaves after a while."""
        prompt = self.prompt[: self.promised // 2] + [61] + self.tokens(30)
        with self.player.server.send(
            "/v1/completions", prompt=prompt, max_tokens=99, cache_salt=self.salt, stream=True
        ):
            time.sleep(self.rng.choice([0, 0.005, 0.03]))

    def take_turn(self, turn, is_exact):
        if self.player.mix["cancellations"] == "some":
            self.interrupt()
        fields = {"response_format": LETTERS, "ignore_eos": False} if self.is_constrained else {}
        (choice,), cached = self.player.ask(
            [self.prompt], cache_salt=self.salt, max_tokens=self.rng.randint(1, 9), **fields
        )
        assert not self.is_constrained or re.fullmatch(r'\s*("[a-m]*)?', choice["text"])
        promised = max(self.promised - self.player.lost, 0)
        assert cached == promised if is_exact else cached <= promised, f"{cached} of {promised}, turn {turn}"
        self.promised = len(self.prompt) + (0 if turn >= 2 else len(choice["token_ids"])) - 1
        if turn < 2:
            self.prompt = self.prompt + choice["token_ids"] + self.tokens(self.rng.randint(1, 20))


def converse(player):
    mix, rng = player.mix, random.Random(str(player.mix))
    conversations = [Conversation(player, random.Random(rng.random()), i) for i in range(CONVERSATIONS)]
    is_exact = mix["memory"] == "ample" or (mix["pool"] != "none" and mix["family"] not in WITH_STATES)
    with ThreadPoolExecutor(CONVERSATIONS) as threads:
        for turn in range(4):
            list(threads.map(Conversation.take_turn, conversations, *map(itertools.repeat, (turn, is_exact))))
            player.settle()
            if mix["pool"] != "none" and rng.random() < 0.7:
                player.server.http.post("/reset_prefix_cache")


def draft_and_hit(player):
    """However tight the memory, a request that runs alone is hit by its next turn. The bias lets even a
    drafter of random weights be right."""
    prompt = [*range(70, 110)]
    _, proposed, accepted = counters(player.server) if player.mix["drafter"] != "none" else (0, 0, 0)
    if model_of(player.mix).endswith("-mtp") and player.mix["replies"] == "free":
        assert 0 < accepted < proposed
    (choice,), _ = player.ask([prompt], max_tokens=8, logit_bias={9: 100})
    assert player.mix["drafter"] == "none" or counters(player.server)[2] > accepted
    player.settle()
    assert player.ask([prompt + choice["token_ids"] + [5]], max_tokens=1)[1] == 47 - player.lost


def preempt(player):
    """Requests that fit together when they start, and not when they end. The cheaper crowds come first."""
    longest = max_length_of(player.mix) - 12
    for first, (count, start, length) in enumerate(
        [(12, 2, 48), (8, 100, 36), (6 if longest < MAX_LENGTH else 3, 2, longest)]
    ):
        player.ask(
            [[200 + first, *range(i, i + start - 1)] for i in range(300, 300 + count)],
            max_tokens=length,
            engine=0,
        )
        if player.server.metric("vllm:num_preemptions_total"):
            return
    pytest.fail("no request was preempted")


def play(mix, formats, serve, oracle, build_dir, tmp_path):
    model = oracle / model_of(mix)
    with contextlib.ExitStack() as stack:
        flags = [*flags_of(mix, oracle, stack, tmp_path / "pool"), *formats]
        if mix["memory"] == "tight":
            flags += ["--kv-cache-memory-bytes", tight_memory(mix, build_dir, model, flags, tmp_path)]
        player = Player(stack.enter_context(serve(model, *flags)), mix)
        converse(player)
        draft_and_hit(player)
        if mix["memory"] == "tight":
            preempt(player)
    return player.replies


def check_block_by_block(mix, replies, cache, bounds, oracle, tmp_path):
    import layerwise  # which imports torch and transformers

    reference = layerwise.reference_of(oracle / model_of(mix), mix["weights"])
    worst = reference.compare(Trace(tmp_path), replies, cache, bounds)
    print(model_of(mix), cache, mix["weights"], layerwise.summary(worst))
    assert not layerwise.failures(worst, bounds)


def test_in_float32(mix, serve, oracle, build_dir, tmp_path):
    """The order of a sum can tip a choice of experts or positions, and a reply then parts from the plain run.
    It must be right for the choices that it made."""
    formats = ["--dtype", "float32", "--quantization", mix["weights"]]
    replies = play(mix, [*formats, "--trace-dir", tmp_path], serve, oracle, build_dir, tmp_path)
    with serve(oracle / model_of(mix), "--no-enable-prefix-caching", *formats) as plain:
        prompts = [reply.prompt + reply.tokens for reply in replies]
        choices = plain.complete(prompts, max_tokens=0, echo=True, logprobs=1, **AS_IDS)["choices"]
    parted = []
    for reply, choice in zip(replies, choices, strict=True):
        own = [top[f"token_id:{token}"] for token, top in zip(reply.tokens, reply.top_logprobs, strict=True)]
        assert not reply.is_greedy or own == [max(top.values()) for top in reply.top_logprobs]
        expected = choice["logprobs"]["token_logprobs"][len(reply.prompt) :]
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][len(reply.prompt) :]]
        if own != pytest.approx(expected, abs=TOLERANCE) or (
            reply.is_greedy and own != pytest.approx(best, abs=TOLERANCE)
        ):
            parted.append(reply)
    if parted:
        check_block_by_block(mix, parted, "float32", FLOAT32, oracle, tmp_path)


def test_in_bfloat16_and_fp8(mix, serve, oracle, build_dir, tmp_path, device):
    cache = ["auto", "fp8"][mix["page"] != 16]
    formats = ["--dtype", "bfloat16", "--kv-cache-dtype", cache, "--quantization", mix["weights"]]
    replies = play(mix, [*formats, "--trace-dir", tmp_path], serve, oracle, build_dir, tmp_path)
    check_block_by_block(
        mix, replies, cache, bounds_of(model_of(mix), device, cache, mix["weights"]), oracle, tmp_path
    )


def test_batch_invariant(mix, serve, oracle, build_dir, tmp_path, device):
    """Every reply has the bits that its text gets as a prompt, from a server with the same ranks and no other
    feature."""
    drawn = random.Random(str(mix)).choice(INVARIANT_FORMATS + INVARIANT_FORMATS[1:])
    dtype, cache = mix.get("formats", drawn).split("/")
    formats = ["--dtype", dtype, "--kv-cache-dtype", cache, "--quantization", mix["weights"]]
    formats += ["--batch-invariant", "--device", device]  # `plan` would take a GPU's pages of 64
    ranks = [*mix["ranks"].split(), "--cp-kv-cache-interleave-size", mix["interleave"]]
    with ThreadPoolExecutor(1) as thread:  # starting a server takes longer than the requests do
        playing = thread.submit(play, mix, formats, serve, oracle, build_dir, tmp_path)
        with serve(oracle / model_of(mix), "--no-enable-prefix-caching", *ranks, *formats) as plain:
            replies = playing.result()
            prompts = [reply.prompt + reply.tokens for reply in replies]
            choices = plain.complete(prompts, max_tokens=0, echo=True, logprobs=1, **AS_IDS)["choices"]
    for reply, choice in zip(replies, choices, strict=True):
        assert reply.top_logprobs == choice["logprobs"]["top_logprobs"][len(reply.prompt) :], (dtype, cache)
        assert not reply.is_greedy or all(len(top) == 1 for top in reply.top_logprobs)
