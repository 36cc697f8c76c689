"""On the CPU a 4-bit copy of the head spares reading most of it, and changes no token."""

import json
import subprocess

import pytest
import toy_model
from parity import counters, drafting
from serving import Server

CONFIG = toy_model.CONFIG | {"vocab_size": 33001, "hidden_size": 128, "torch_dtype": "bfloat16"}
FLAGS = ["--device", "cpu", "--load-format", "dummy", "--threads", "2", "--kv-cache-memory-bytes", "16M"]
SETTINGS = [
    dict(temperature=0),
    dict(temperature=1),
    dict(temperature=0.1, top_p=0.8),
    dict(temperature=1, top_k=10, top_p=0.9, repetition_penalty=1.2),
    dict(temperature=0.5, min_p=0.2, frequency_penalty=0.5, logit_bias={"20": 4, "21": 5}),
]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


@pytest.mark.parametrize("flags", [(), ("--quantization", "int4", *drafting("ngram", prompt_lookup_min=1))])
def test_tokens_are_those_of_the_whole_head(build_dir, model, flags):
    """Log-probabilities need every logit."""
    with Server(build_dir, model, *FLAGS, "--no-enable-prefix-caching", *flags) as server:
        for seed, settings in enumerate(SETTINGS):
            fields = dict(settings, seed=seed, max_tokens=40, ignore_eos=True, return_token_ids=True)
            screened, whole = (
                server.complete([20, 21, 22, 20], **fields, **more)["choices"][0]["token_ids"]
                for more in ({}, {"logprobs": 1})
            )
            assert screened == whole and len(whole) == 40
        assert not flags or counters(server)[1] > 0


@pytest.mark.parametrize("flags", [(), ("--dtype=float32",), ("--batch-invariant",)])
def test_exact_modes_read_the_whole_head(build_dir, model, flags):
    sizes = ["--batch-size=2", "--output-len=4", "--num-iters=1", "--num-iters-warmup=0"]
    command = [
        build_dir / "latens",
        "bench",
        "latency",
        "--model",
        model,
        "--profile",
        *sizes,
        *FLAGS,
        *flags,
    ]
    profile = subprocess.check_output(command, text=True)
    assert ("sample_screened" in profile, "linear 128 -> 33001" in profile) == (not flags, bool(flags))
