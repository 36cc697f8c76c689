"""Comparing a server's replies with the oracle's."""

import json
from concurrent.futures import ThreadPoolExecutor

from oracle_models import TOP

TOLERANCE = 1e-3  # in fp32; transformers' own paths agree within 4e-5
AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def load_cases(checkpoint):
    return json.loads((checkpoint / "expected.json").read_text())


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


def check_together(server, cases, salted=True):
    """With salts, none of them can reuse another's work."""
    salts = [{"cache_salt": f"together {i}"} if salted else {} for i in range(len(cases))]
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(lambda case, salt: check(server, case, **salt), cases, salts))
