"""Any mix of features gives the answers of a plain run on one rank, and keeps its cache hits."""

import contextlib
import functools
import itertools
import json
import random
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from parity import AS_IDS, TOLERANCE, drafting
from redis_server import RedisServer

pytestmark = pytest.mark.device
OPTIONS = {
    "family": ["dense", "sparse", "hybrid", "k3", "gqa", "windows"],
    "ranks": ["-tp 1", "-tp 2", "-tp 2 -dcp 2", "-pp 2"],
    "interleave": [1, 16],
    "page": [2, 16, 64],
    "chunk": [23, 64, 512],
    "memory": ["ample", "tight"],
    "drafter": ["none", "mtp", "ngram", "draft_model", "dspark"],
    "pool": ["none", "host", "file", "redis"],
    "cancellations": ["none", "some"],
}
MODELS = {"dense": "glm4_moe_lite", "sparse": "glm_moe_dsa", "hybrid": "kimi_linear", "gqa": "qwen2-odd"}
MODELS |= {"k3": "kimi_k3", "windows": "qwen3-windows"}
WITH_MTP, WITH_STATES = ["dense", "sparse", "hybrid"], ["hybrid", "k3"]
MAX_LENGTH, CONVERSATIONS = 352, 3

# In 16 and 8 bits, errors of log-probabilities against one rank in the same formats.
MEAN_BOUND, TOKEN_BOUND = 0.15, 0.25
NEAR_TIE = {"float32": 1e-5, "auto": 0.03, "fp8": 0.1}  # by format, in standard deviations of the scores


def draw_mix(rng):
    while True:
        mix = {name: rng.choice(choices) for name, choices in OPTIONS.items()}
        if mix["page"] % mix["interleave"] == 0 and (mix["drafter"] != "mtp" or mix["family"] in WITH_MTP):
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


def pytest_generate_tests(metafunc):
    if "mix" in metafunc.fixturenames:
        mixes = every_pair()
        if metafunc.config.getoption("--exhaustive") and metafunc.function is test_in_float32:
            mixes = [draw_mix(random.Random(seed)) for seed in range(1000)]
        metafunc.parametrize("mix", mixes, ids=lambda mix: ",".join(map(str, mix.values())).replace(" ", ""))


def model_of(mix):
    predicts = mix["drafter"] in ("mtp", "dspark") and mix["family"] in WITH_MTP
    return f"{mix['family']}-mtp" if predicts else MODELS[mix["family"]]


def flags_of(mix, oracle, stack, tmp_path):
    flags = [
        *mix["ranks"].split(),
        "--cp-kv-cache-interleave-size",
        mix["interleave"],
        "--block-size",
        mix["page"],
    ]
    flags += ["--max-num-batched-tokens", mix["chunk"], "--max-model-len", MAX_LENGTH, "--threads", 1]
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
    return int(1.5 * (rows + in_windows * plan["window_bytes"]) + 6 * plan["state_bytes"])


class Conversation:
    """Starts on either side of the pool's chunk of 256, goes on twice, and then resends its last prompt."""

    def __init__(self, rng, salt):
        self.rng, self.salt = rng, salt
        self.prompt = self.tokens(rng.choice([1, 40, 250, 257]))
        self.promised, self.replies = 0, []

    def tokens(self, count):
        return [self.rng.randrange(5, 60) for _ in range(count)]

    def interrupt(self, server):
        """A request that parts from this conversation, and leaves after a while."""
        prompt = self.prompt[: self.promised // 2] + [61] + self.tokens(30)
        with server.send("/v1/completions", prompt=prompt, max_tokens=99, cache_salt=self.salt, stream=True):
            time.sleep(self.rng.choice([0, 0.005, 0.03]))

    def take_turn(self, server, is_last_new):
        fields = {"max_tokens": self.rng.randint(1, 9), "logprobs": 1, "ignore_eos": True} | AS_IDS
        reply = server.complete(self.prompt, cache_salt=self.salt, **fields)
        choice, promised = reply["choices"][0], self.promised
        self.replies.append((self.prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]))
        self.promised = len(self.prompt) + (0 if is_last_new else len(choice["token_ids"])) - 1
        if not is_last_new:
            self.prompt = self.prompt + choice["token_ids"] + self.tokens(self.rng.randint(1, 20))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], promised


def play(server, mix):
    rng = random.Random(str(mix))
    conversations = [Conversation(random.Random(rng.random()), f"user {i}") for i in range(CONVERSATIONS)]
    lost = int(mix["drafter"] == "mtp" and mix["family"] not in WITH_STATES)
    is_exact = mix["memory"] == "ample" or (mix["pool"] != "none" and mix["family"] not in WITH_STATES)

    def take_turn(conversation, turn):
        if mix["cancellations"] == "some":
            conversation.interrupt(server)
        cached, promised = conversation.take_turn(server, turn >= 2)
        promised = max(promised - lost, 0)
        assert cached == promised if is_exact else cached <= promised, f"{cached} of {promised}, turn {turn}"

    with ThreadPoolExecutor(CONVERSATIONS) as threads:
        for turn in range(4):
            list(threads.map(take_turn, conversations, itertools.repeat(turn)))
            server.wait_for_metric("latens:kv_cache_pages_in_use", 0)
            if mix["pool"] != "none":
                server.settle_pool()
                if rng.random() < 0.7:
                    server.http.post("/reset_prefix_cache")
    return [reply for conversation in conversations for reply in conversation.replies]


class Answer(NamedTuple):
    """A generated token, beside the plain run that was fed the same ones."""

    tokens: list  # up to and with it
    logprob: float
    error: float
    gap: float  # by which the plain run prefers another token


def compare(mix, formats, serve, oracle, build_dir, tmp_path):
    model = oracle / model_of(mix)
    with contextlib.ExitStack() as stack:
        flags = [*flags_of(mix, oracle, stack, tmp_path), *formats]
        if mix["memory"] == "tight":
            flags += ["--kv-cache-memory-bytes", tight_memory(mix, build_dir, model, flags, tmp_path)]
        with serve(model, *flags) as server:
            replies = play(server, mix)
    prompts = [prompt + tokens for prompt, tokens, _ in replies]
    with serve(model, "--no-enable-prefix-caching", *formats) as reference:
        choices = reference.complete(prompts, max_tokens=0, echo=True, logprobs=1, **AS_IDS)["choices"]
    for (prompt, tokens, logprobs), choice in zip(replies, choices, strict=True):
        for end, logprob in enumerate(logprobs, len(prompt) + 1):
            expected, top = (choice["logprobs"][key][end - 1] for key in ("token_logprobs", "top_logprobs"))
            if gap := max(top.values()) - expected:
                print(f"position {end - 1}: the reference prefers another token by {gap:.2g}")
            yield Answer((prompt + tokens)[:end], logprob, abs(logprob - expected), gap)


def test_in_float32(mix, serve, oracle, build_dir, tmp_path):
    """The order of a sum can tip a choice of experts or positions. Then transformers, tipped, must agree."""
    for answer in compare(mix, ["--dtype", "float32"], serve, oracle, build_dir, tmp_path):
        if max(answer.error, answer.gap) >= TOLERANCE:
            import near_ties  # which imports torch and transformers

            outcomes = dict(near_ties.outcomes(oracle / model_of(mix), answer.tokens, NEAR_TIE["float32"]))
            print(f"position {len(answer.tokens) - 1}: {answer.logprob}, where transformers has {outcomes}")
            assert max(outcomes.values()) - min(outcomes.values()) > answer.error - TOLERANCE
            assert min(abs(answer.logprob - logprob) for logprob in outcomes.values()) < TOLERANCE
            assert answer.gap < TOLERANCE or answer.error >= TOLERANCE


def test_in_bfloat16_and_fp8(mix, serve, oracle, build_dir, tmp_path, device):
    """A token may be far off only where rounding can have tipped its experts or positions."""
    if device != "cuda":
        pytest.skip("it is for the GPU's fastest kernels and its graphs")
    import near_ties

    cache_format = ["auto", "fp8"][every_pair().index(mix) % 2]
    formats = ["--dtype", "bfloat16", "--kv-cache-dtype", cache_format]
    answers = list(compare(mix, formats, serve, oracle, build_dir, tmp_path))
    for tokens, _, error, gap in answers:
        if max(error, gap) >= TOKEN_BOUND:
            margin = near_ties.last_margin(oracle / model_of(mix), tokens)
            print(f"position {len(tokens) - 1}: off by {error:.2g}, at a gap of {margin:.2g} deviations")
            assert margin < NEAR_TIE[cache_format]
    assert statistics.mean(answer.error for answer in answers) < MEAN_BOUND
    assert statistics.mean(answer.gap for answer in answers) < MEAN_BOUND
