"""The serving benchmark's checkpoints load, and its workloads run. No time is judged."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from serving import Server

BENCH = Path(__file__).resolve().parents[2] / "bench"
SHAPES = ["v2-lite", "v32-rank", "k2-rank", "glm52-rank", "k3-rank", "kimi-linear", "glm-flash"]


@pytest.fixture
def narrow(monkeypatch, tmp_path):
    """Writes four layers of a shape, with a narrow residual and few experts."""
    monkeypatch.syspath_prepend(BENCH)
    import model_shapes
    import random_checkpoint

    def write(shape):
        config = model_shapes.config_of(shape, {"num_attention_heads": 2, "num_hidden_layers": 4})
        sizes = dict(hidden_size=128, intermediate_size=128, moe_intermediate_size=128, vocab_size=256)
        sizes |= dict(n_routed_experts=32, num_experts=32, routed_expert_hidden_size=128, index_n_heads=2)
        config |= {key: size for key, size in sizes.items() if key in config}
        if "linear_attn_config" in config:
            config["linear_attn_config"] = config["linear_attn_config"] | {"num_heads": 2}
        random_checkpoint.write_weights(config, tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shapes_checkpoint_has_the_tensors_that_the_model_reads(build_dir, narrow, shape):
    with Server(build_dir, narrow(shape), "--device=cpu", "--max-model-len=64") as server:
        (choice,) = server.complete([5, 6, 7, 8], max_tokens=4, logprobs=0, ignore_eos=True)["choices"]
    assert all(-math.log(256) < logprob < -0.01 for logprob in choice["logprobs"]["token_logprobs"])


@pytest.mark.parametrize("shape, gib", [("v4-rank", 19), ("v41-rank", 39), ("glm53-rank", 38)])
def test_a_shape_for_dummy_weights_is_an_eighth_of_its_model(build_dir, monkeypatch, tmp_path, shape, gib):
    monkeypatch.syspath_prepend(BENCH)
    import model_shapes

    (tmp_path / "config.json").write_text(json.dumps(model_shapes.config_of(shape, {})))
    command = [build_dir / "latens", "plan", tmp_path, "--device-memory=80", f"--output-json={tmp_path}/plan"]
    subprocess.run(command, check=True, capture_output=True)
    assert round(json.loads((tmp_path / "plan").read_text())["weight_bytes"] / 2**30) == gib


def test_the_twelve_workloads(build_dir, narrow, tmp_path):
    script = [sys.executable, BENCH / "workloads.py", "k2-rank", narrow("k2-rank"), "--shrink=1000"]
    server = [build_dir / "latens", "serve", "--device=cpu"]
    subprocess.run([*script, f"--output-json={tmp_path}/out.json", "--", *server], check=True)
    results = json.loads((tmp_path / "out.json").read_text())
    recorded = (BENCH / "results/workloads_vllm.tsv").read_text()
    assert len(results["figures"]) == 12 and "speedup" not in results
    assert all(figure > 0 and f"k2-rank\t{name}\t" in recorded for name, figure in results["figures"].items())
