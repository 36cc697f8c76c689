"""Comparing a server's replies with the oracle's."""

import json
import os
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor

from oracle_models import DRAFTS, STEPS, TOP
from serving import MPI_ENVIRONMENT, MPIRUN

TOLERANCE = 1e-3  # in fp32; transformers' own paths agree within 4e-5
AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def drafting(method, tokens=DRAFTS, adaptive=False, **more):
    """Unless it is `adaptive`, every step drafts `tokens`, so that counts do not depend on the clock."""
    config = {"method": method, "num_speculative_tokens": tokens}
    if not adaptive:
        config["num_speculative_tokens_per_batch_size"] = [[1, 1, tokens]]
    return "--speculative-config", json.dumps(config | more)


def counters(server):
    return [
        server.metric(f"vllm:spec_decode_num_{x}_total")
        for x in ("drafts", "draft_tokens", "accepted_tokens")
    ]


def draft_logits(build_dir, model, asked, max_tokens, options):
    """What draft_driver prints for the cases, each continued after some of its output tokens."""
    options = {"dtype": "float32", "poison-memory": "true", "threads": 1} | options
    options |= {"kv-cache-memory-bytes": "64M", "max-num-batched-tokens": 32}
    command = [
        build_dir / "tests" / "draft_driver",
        model,
        max_tokens,
        *(x for o in options.items() for x in o),
    ]
    command += ["--", *(",".join(map(str, case["prompt"] + case["output"][:given])) for case, given in asked)]
    ranks = options.get("tp", 1) * options.get("pp", 1)
    launcher = [*MPIRUN, "-n", ranks] if ranks > 1 else []
    output = subprocess.check_output([*map(str, launcher + command)], env=os.environ | MPI_ENVIRONMENT)
    return map(json.loads, output.splitlines())


def least_memory(build_dir, model, flags):
    """Within 2%, the smallest cache that holds one request of the --max-model-len in `flags`."""
    command = [build_dir / "latens", "plan", model, "--device-memory", 8, *flags, "--kv-cache-memory-bytes"]
    low, high = 1 << 10, 1 << 30
    while high > 1.02 * low:
        middle = int((low * high) ** 0.5)
        fails = subprocess.run([*map(str, command), str(middle)], capture_output=True).returncode
        low, high = (middle, high) if fails else (low, middle)
    return high


def load_cases(checkpoint):
    return json.loads((checkpoint / "expected.json").read_text())


def short(cases):
    return [case for case in cases.values() if len(case["prompt"]) <= 300]


def errors(step, reported):
    """How far each expected log-probability is from the reported one, or from the last if absent."""
    floor = min(reported.values())
    pairs = zip(step["top_ids"], step["top_logprobs"], strict=True)
    return [abs(reported.get(f"token_id:{token}", floor) - logprob) for token, logprob in pairs]


def check(server, case, given=0, count=None, **fields):
    """Continues the case after `given` of its output tokens, and returns the reply's cached_tokens."""
    count = count or len(case["output"]) - given
    fields = {"max_tokens": count, "logprobs": TOP + 3} | AS_IDS | fields
    reply = server.complete(case["prompt"] + case["output"][:given], **fields)
    choice = reply["choices"][0]
    assert choice["token_ids"] == case["output"][given : given + count]
    for step, reported in zip(
        case["steps"][given : given + count], choice["logprobs"]["top_logprobs"], strict=True
    ):
        assert max(errors(step, reported)) < TOLERANCE
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def check_together(server, cases, salted=True, **fields):
    """With salts, none of them can reuse another's work."""
    salts = [{"cache_salt": f"together {i}"} if salted else {} for i in range(len(cases))]
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(lambda case, salt: check(server, case, **salt, **fields), cases, salts))


def mean_error(case, reported):
    return statistics.mean(e for pair in zip(case["steps"], reported, strict=True) for e in errors(*pair))


def feed(server, cases):
    """Each case's log-probabilities when it is fed its expected tokens: in one prompt, and one at a time."""
    fields = {"logprobs": 20} | AS_IDS
    whole = server.complete(
        [c["prompt"] + c["output"] for c in cases], max_tokens=0, echo=True, cache_salt="whole", **fields
    )
    # Each further prompt is a prefix hit and one token, which is a decode step.
    steps = [
        server.complete([c["prompt"] + c["output"][:i] for c in cases], max_tokens=1, **fields)
        for i in range(STEPS)
    ]
    for i, case in enumerate(cases):
        yield (
            case,
            whole["choices"][i]["logprobs"]["top_logprobs"][-STEPS:],
            [step["choices"][i]["logprobs"]["top_logprobs"][0] for step in steps],
        )
