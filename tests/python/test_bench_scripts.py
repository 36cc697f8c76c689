"""The scripts of bench/ run, and report what they measured. No time is judged."""

import json
import random
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import oracle_models
import toy_model
from serving import Server

BENCH = Path(__file__).resolve().parents[2] / "bench"


def run(script, *arguments):
    return subprocess.run(
        [sys.executable, BENCH / script, *map(str, arguments)], capture_output=True, text=True
    )


def measure(script, build_dir, folder, *arguments):
    """What the script printed, and its JSON."""
    path = folder / "results.json"
    result = run(script, build_dir / "latens", *arguments, "--num-iters", 1, "--output-json", path)
    assert result.returncode == 0, result.stderr
    return result.stdout, json.loads(path.read_text())


NGRAM = ["--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 2})]


def test_a_short_soak(build_dir, toy_checkpoint, tmp_path):
    flags = [*toy_model.FLAGS, *NGRAM, "--max-model-len", 1024, "--kv-cache-memory-bytes", "1M"]
    path = tmp_path / "results.json"
    run("soak.py", build_dir / "latens", toy_checkpoint, "--seconds", 1, "--output-json", path, *flags)
    results = json.loads(path.read_text())  # a second says nothing about memory
    assert (results["wrong"], results["pages_in_use"], results["exit_status"]) == (0, 0, 0)
    assert results["answers"] and results["disconnects"] and results["refusals"]


def test_drafting_compares_the_adaptive_choice_with_each_fixed_one(build_dir, oracle, tmp_path):
    path = tmp_path / "results.json"
    sizes = ["--num-speculative-tokens", 1, "--batch-sizes", 2, "--acceptance-lengths", 2, "--steps", 8]
    result = run("drafting.py", build_dir / "latens", oracle / "dense-mtp", *sizes, "--output-json", path)
    assert result.returncode == 0, result.stderr
    results = json.loads(path.read_text())
    assert all(rates["step_seconds"] > 0 for rates in results["fixed"]["2"])
    assert [len(row["fixed"]) for row in results["adaptive"]] == [2]


def test_live_replay_counts_hits(build_dir, toy_checkpoint, tmp_path):
    trace, path = tmp_path / "trace.json", tmp_path / "results.json"
    requests = [{"hash_ids": ids, "out": 9} for ids in ([1, 2], [1, 2, 3], [1, 4], [1, 4])]
    trace.write_text(json.dumps({"block_size": 64, "requests": requests}))
    arguments = ["--trace", trace, trace, "--shrink", 2, "--output-json", path, *toy_model.FLAGS, *NGRAM]
    result = run("live_replay.py", build_dir / "latens", toy_checkpoint, *arguments)
    assert result.returncode == 0, result.stderr
    results = json.loads(path.read_text())
    assert results["hit_rate"] == results["ideal_hit_rate"] == (64 + 32 + 63) / (9 * 32)


def test_perplexity_grows_little_with_int8(build_dir, oracle, tmp_path):
    text, path = tmp_path / "text", tmp_path / "results.json"
    text.write_text(" ".join(map(str, range(400))))
    arguments = [build_dir / "latens", oracle / "qwen3-to-int8", text, "--formats", "int8", "--device", "cpu"]
    result = run("perplexity.py", *arguments, "--windows", 2, "--output-json", path)
    assert result.returncode == 0, result.stderr
    assert 0 < abs(json.loads(path.read_text())["latens"]["int8"]["added"]) < 0.05
    assert "lower --windows" in run("perplexity.py", *arguments, "--windows", 9).stderr


def test_mask_times(build_dir, toy_checkpoint):
    result = run("masks.py", build_dir / "tests" / "constraint_driver", toy_checkpoint)
    assert result.returncode == 0 and "json_object" in result.stdout, result.stderr


def test_recorded_peers_are_marked_in_the_table_and_the_plot(build_dir, tmp_path):
    shapes, plot = tmp_path / "shapes.tsv", tmp_path / "plot.svg"
    rows = [
        "suite heads batch s_q context peer_us attended peer_planner_us",
        "dense-decode 2 1 2 64 25.5 all 9",
        "dense-prefill 2 1 8 8 -",
        "sparse-mixed 2 3 1 64 7.5 10 9",
    ]
    shapes.write_text("\n".join(rows).replace(" ", "\t"))
    text, results = measure(
        "attention.py", build_dir, tmp_path, "--shapes", shapes, "--no-peers", "--device=cpu"
    )
    assert "FlashMLA (recorded)" in text and "cuDNN was neither run nor recorded for 1 rows" in text
    assert [row.get("peer_source") for row in results["rows"]] == ["recorded", None, "recorded"]

    result = run("plot.py", "--results", tmp_path / "results.json", "--output", plot)
    assert result.returncode == 0, result.stderr
    labels = set(ElementTree.parse(plot).getroot().itertext())
    assert {"25.5 (recorded)", "2 heads, 1 × 64, 2 queries", "2 heads, 1 × 8"} <= labels
    assert {"7.5 + 4 (recorded)", "2 heads, 3 × 10 of 64"} <= labels


def test_sparse_and_dense_are_timed_and_drawn(build_dir, tmp_path):
    config = oracle_models.MODELS["deepseek_v32"]["config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    workload = ["--contexts", 64, "--layers", 1, "--output-len", 8, "--batch-size", 2]
    _, results = measure("sparse_context.py", build_dir, tmp_path, tmp_path, *workload, "--device=cpu")
    (row,) = results["rows"]

    plot = tmp_path / "plot.svg"
    result = run("plot.py", "--results", tmp_path / "results.json", "--output", plot)
    assert result.returncode == 0, result.stderr
    labels = set(ElementTree.parse(plot).getroot().itertext())
    assert {f"sparse {row['sparse_ms']:.2f}", f"dense {row['dense_ms']:.2f}"} <= labels


def test_serving_times_both_ways(build_dir, tmp_path, toy_checkpoint):
    workload = ["--batch-size", 3, "--output-len", 4, "--load-format=dummy"]
    _, results = measure("serving.py", build_dir, tmp_path, toy_checkpoint, *workload, *toy_model.FLAGS)
    (offline,), (http,) = results["offline_latencies"], results["http_latencies"]
    assert abs(offline * (1 + results["http_cost"]) / http - 1) < 1e-6


def test_a_history_is_the_same_prompt_in_every_protocol(build_dir, tmp_path, toy_checkpoint):
    """The script itself compares a known history's ids with a new one's."""
    workload = ["--tokens", 20000, "--shapes", "short", "--tool-call-parser", "glm47", *toy_model.FLAGS]
    _, results = measure("history.py", build_dir, tmp_path, toy_checkpoint, *workload)
    assert len(results) == 3 and len({(r["tokens"], r["rounds"]) for r in results.values()}) == 1


def test_latency_runs_the_chosen_workloads(build_dir, tmp_path, toy_checkpoint):
    flags = ["--workloads", "batch-8", "--load-format=dummy", *toy_model.FLAGS]
    text, results = measure("latency.py", build_dir, tmp_path, toy_checkpoint, *flags)
    ((name, result),) = results["workloads"].items()
    assert name == "batch-8" and f"{result['decode_tokens_per_second']:.1f}" in text
    assert abs(result["tokens_per_second"] * result["avg_latency"] / (8 * 128) - 1) < 1e-6


def test_a_refused_request_is_not_timed(build_dir, toy_checkpoint):
    flags = ["--num-iters", 1, "--input-len", 600, *toy_model.FLAGS, "--max-model-len", 512]
    result = run("startup.py", build_dir / "latens", "--model", toy_checkpoint, *flags)
    assert "First token" in result.stdout and "serve" not in result.stdout
    assert result.returncode == 1 and "a request failed" in result.stderr


def score(server, folder, *arguments):
    path = folder / "results.json"
    result = run("accuracy.py", *arguments, "--base-url", f"{server.url}/v1", "--output-json", path)
    assert result.returncode == 0, result.stderr
    return json.loads(path.read_text())


def saying(build_dir, folder, text):
    toy_model.write_scripted_checkpoint(folder, None, [[text]])
    return Server(build_dir, folder, *toy_model.FLAGS)


def test_gsm8k_compares_final_numbers(build_dir, tmp_path):
    problems = tmp_path / "problems.jsonl"
    answers = ["7 #### 1200", "#### 1,200", "1200 #### 120", "#### -1200", "#### 7"]
    lines = [json.dumps({"question": "How many?", "answer": answer}) for answer in answers]
    problems.write_text("\ufeff" + "\r\n".join(lines))
    with saying(build_dir, tmp_path, " It is 7.\n#### $1,200.00 in 7 days\n\nQuestion: 7?") as server:
        results = score(server, tmp_path, "gsm8k", "--test", problems, "--train", problems)
    assert [case["correct"] for case in results["cases"]] == [True, True, False, False, False]
    assert results["accuracy"] == 0.4


def test_passkey_finds_only_the_right_key(build_dir, tmp_path):
    with saying(build_dir, tmp_path, f"~{random.Random(3).randrange(10_000, 100_000)}.") as server:
        (length,) = score(server, tmp_path, "passkey", "--tokens", 900, "--trials", 3, "--seed", 3)["lengths"]
    assert [(case["depth"], case["correct"]) for case in length["cases"]] == [
        (0, True),
        (0.5, False),
        (1, False),
    ]
    assert all(820 < case["prompt_tokens"] <= 900 for case in length["cases"])


def test_loglikelihood_weighs_documents_by_their_tokens(serve_toy, tmp_path):
    texts = {tmp_path / "a.txt": "The lazy dog. " * 20, tmp_path / "b.txt": "你好"}
    for path, text in texts.items():
        path.write_text(text)
    with serve_toy("--max-model-len", 512) as server:
        results = score(server, tmp_path, "loglikelihood", *texts)
        choices = server.complete([*texts.values()], max_tokens=0, echo=True, logprobs=0)["choices"]
        refused = run("accuracy.py", "passkey", "--base-url", f"{server.url}/v1")
    scores = [value for choice in choices for value in choice["logprobs"]["token_logprobs"][1:]]
    assert results["tokens"] == len(scores)
    assert abs(results["nats_per_token"] - sum(scores) / len(scores)) < 1e-4
    assert refused.returncode == 1 and "answered 400" in refused.stderr and not refused.stdout


def test_copying_compares_the_texts(build_dir, toy_checkpoint, tmp_path):
    arguments = [toy_checkpoint, "--output-len", 8, *toy_model.FLAGS, "--max-model-len", 2048]
    _, results = measure("copying.py", build_dir, tmp_path, *arguments)
    assert results["same_text"] and results["plain"] > 0 and results["ngram"] > 0


def test_offload_gives_each_request_its_limit(build_dir, oracle, tmp_path):
    model = oracle / "deepseek_v4"
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 2048}
    (tmp_path / "config.json").write_text(json.dumps(config))
    sizes = ["--layers", 2, "--input-len", 64, "--device=cpu", "--kv-cache-memory-bytes=64M"]
    _, results = measure("offload.py", build_dir, tmp_path, tmp_path / "config.json", *sizes)
    decode = results["decode"]
    step_bytes = decode["bytes_per_second"] / decode["tokens_per_second"]
    assert (
        round(results["offloaded_bytes"] / step_bytes * config["num_experts_per_tok"])
        == config["n_routed_experts"]
    )
    assert results["prompt"]["limit"] == results["append"]["limit"] > 1e8 and decode["limit"] > 1e8
