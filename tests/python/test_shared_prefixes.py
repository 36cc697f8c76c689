"""Requests that run together on one cached prefix get the answers that each gets alone."""

import random

import pytest
from parity import AS_IDS, TOLERANCE, drafting

pytestmark = pytest.mark.device
SETTINGS = {
    "latent": ["glm4_moe_lite", "--block-size", 16],
    "longer than a slice": ["glm4_moe_lite", "--block-size", 64],
    "drafts": ["dense-mtp", "--block-size", 2, *drafting("mtp")],
    "ranks": ["dense-mtp", "--block-size", 16, "-tp", 2, "-dcp", 2, "--threads", 1, *drafting("mtp")],
    "grouped-query": ["qwen3-windows", "--block-size", 16],
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_answers_are_unchanged(setting, serve, oracle, device):
    rng = random.Random(setting)

    def tokens(count):
        return [rng.randrange(5, 60) for _ in range(count)]

    # A GPU shares only what saves it more than its further launches cost.
    length = 1400 if device == "cuda" or setting == "longer than a slice" else 300
    samples = 8 if device == "cuda" else 2
    system = tokens(length)
    histories = [system + tokens(290), system + tokens(10), tokens(length + 5)]
    prompts = [histories[0] + tokens(tail) for tail in (0, 3, 150, 150, 170)]  # the long ones are expanded
    prompts += [histories[1] + tokens(1), histories[2] + tokens(2), histories[2] + tokens(2), tokens(20)]
    model, *flags = SETTINGS[setting]
    with serve(oracle / model, *flags) as server:
        server.complete(histories, max_tokens=1)
        fields = {"n": samples, "temperature": 1, "seed": 1, "max_tokens": 6, "ignore_eos": True}
        choices = server.complete(prompts, logprobs=0, **fields, **AS_IDS)["choices"]
        for index, prompt in enumerate(prompts):
            choice = choices[index * samples + index % samples]
            alone = server.complete(
                prompt + choice["token_ids"], max_tokens=0, echo=True, logprobs=0, **AS_IDS
            )
            expected = alone["choices"][0]["logprobs"]["token_logprobs"][len(prompt) :]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)
