"""The simulated engine benchmarks: exact counts on small traces, and hit rates on the public ones."""

import json
import random
import shutil
import subprocess
from collections import OrderedDict

import pytest
from serving import PATIENCE, environment


@pytest.fixture
def bench(build_dir, tmp_path):
    def run(command, *flags, status=0):
        output = tmp_path / "result.json"
        arguments = [build_dir / "latens", "bench", command, *map(str, flags), "--output-json", output]
        env = environment(HF_HUB_OFFLINE="1")
        done = subprocess.run(
            arguments, capture_output=True, text=True, timeout=PATIENCE, env=env, check=False
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else json.loads(output.read_text())

    return run


@pytest.fixture
def kimi_linear(data_dir, tmp_path):
    shutil.copy(data_dir / "configs" / "Kimi-Linear-48B-A3B-Instruct.json", tmp_path / "config.json")
    return tmp_path


def write_lines(path, requests):
    lines = [{"input_length": length, "output_length": 700, "hash_ids": ids} for length, ids in requests]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_a_mooncake_trace_hits_to_the_token(bench, tmp_path):
    requests = [(1100, [7, 8, 9]), (1100, [7, 8, 9]), (1600, [7, 8, 2**63, -1]), (600, [8, 7]), (0, [])]
    result = bench("replay", "--trace", write_lines(tmp_path / "a.jsonl", requests))
    assert result["hit_tokens"] == result["ideal_hit_tokens"] == 1099 + 1024
    assert result["hit_rate"] == result["ideal_hit_rate"] == (1099 + 1024) / 4400
    assert result["missed_unseen_tokens"] == 4400 - 1099 - 1024


@pytest.mark.parametrize("size", [1, 16, 48, 256, 1024])
def test_a_mooncake_trace_s_block_size_is_found(bench, tmp_path, size):
    requests = [(100 * size, list(range(100))), (100 * size, [0, 1, 2, *range(200, 297)])]
    result = bench("replay", "--trace", write_lines(tmp_path / "a.jsonl", requests))
    assert result["hit_tokens"] == 3 * size


@pytest.mark.parametrize(("scope", "hits"), [("local", 2 * 192), ("global", 192 + 128 + 192 + 64)])
def test_agent_traces_omit_tails_and_nest_subagents(bench, tmp_path, scope, hits):
    subagent = {"type": "subagent", "requests": [{"in": 100, "out": 1, "hash_ids": [1]}]}
    requests = [{"in": 150, "out": 5, "hash_ids": [1, 2]}, subagent, {"in": 200, "hash_ids": [1, 2, 3]}]
    path = tmp_path / "agent.json"
    path.write_text(json.dumps({"block_size": 64, "hash_id_scope": scope, "requests": requests}, indent=1))
    result = bench("replay", "--trace", path, path)
    assert (result["requests"], result["hit_tokens"], result["ideal_hit_tokens"]) == (6, hits, hits)


def test_replies_take_room_only_when_charged(bench, tmp_path):
    trace = write_lines(tmp_path / "a.jsonl", [(1024, [1, 2]), (512, [3]), (1024, [1, 2])])
    flags = ["--trace", trace, "--cache-tokens", 1792]
    assert bench("replay", *flags)["hit_tokens"] == 1023
    assert bench("replay", *flags, "--charge-outputs")["missed_evicted_tokens"] > 0
    assert bench("replay", "--trace", trace, "--concurrency", 3, "--charge-outputs")["hit_tokens"] == 1023


def conversations(rng):
    """Four turns each, so that many uses mean that a prefix is done with."""
    timed = []
    for start in range(600):
        time, ids = start, [rng.getrandbits(60) for _ in range(rng.randint(2, 8))]
        for _ in range(4):
            timed.append((time, ids))
            time, ids = time + rng.uniform(5, 40), [*ids, rng.getrandbits(60)]
    return [ids for _, ids in sorted(timed)]


def documents(rng):
    """A question about one of many documents, a few of which are popular."""
    texts = [[rng.getrandbits(60) for _ in range(rng.randint(2, 10))] for _ in range(1000)]
    chosen = rng.choices(texts, [1 / (rank + 1) for rank in range(len(texts))], k=2500)
    return [[*ids, rng.getrandbits(60)] for ids in chosen]


def lru_hit_rate(prompts, capacity):
    """vLLM's policy: least recently used blocks first, and a prompt's last before its first."""
    blocks, hits = OrderedDict(), 0
    for ids in prompts:
        hits += sum(block in blocks for block in ids)
        for block in reversed(ids):
            blocks[block] = None
            blocks.move_to_end(block)
        while len(blocks) > capacity:
            blocks.popitem(last=False)
    return hits / sum(map(len, prompts))


@pytest.mark.parametrize(("workload", "factor"), [(conversations, 0.97), (documents, 1.1)])
def test_eviction_matches_lru_where_frequency_misleads_and_beats_it_elsewhere(
    bench, tmp_path, workload, factor
):
    prompts = workload(random.Random(1))
    trace = write_lines(tmp_path / "a.jsonl", [(512 * len(ids), ids) for ids in prompts])
    result = bench("replay", "--trace", trace, "--cache-tokens", 512 * 500)
    assert result["hit_rate"] >= factor * lru_hit_rate(prompts, 500)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no request"),
        ('{"input_length": 5, "hash_ids": [1]}\n\n{"input_length": 5', "bad.json: line 3"),
        ('{"input_length": -5, "hash_ids": [1]}', "input_length"),
        ('{"input_length": 5, "hash_ids": ["a"]}', "hash_ids"),
        ("[1, 2]", "input_length"),
        ('{"input_length": 1024, "hash_ids": [1, 2]}\n{"input_length": 32, "hash_ids": [1, 2]}', "line 2"),
        ('{"block_size": 64, "requests": [{"in": 32, "hash_ids": [1, 2]}]}', "cannot have 2 hash_ids"),
        ('{"requests": []}', "block_size"),
        ('{"block_size": 64, "requests": [{"in": 3}]}', "request 1"),
    ],
)
def test_a_bad_trace_gets_one_line(bench, tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    error = bench("replay", "--trace", tmp_path / "bad.json", status=1)
    assert message in error and error.count("\n") == 1


def test_a_small_cache_cuts_prompts_or_is_refused(bench, tmp_path):
    trace = write_lines(tmp_path / "a.jsonl", [(1024, [1, 2])] * 2)
    assert bench("replay", "--trace", trace, "--cache-tokens", 256)["prompt_tokens"] == 2048
    assert "--cache-tokens" in bench("replay", "--trace", trace, "--cache-tokens", 5, status=1)


def test_the_scheduler_benchmark_times_two_sizes(bench):
    results = bench("scheduler", "--input-len", 1000, "--batch-size", 2)
    sizes = [(result["name"], result["size"]) for result in results]
    assert sizes == [("lookup", 1000), ("lookup", 10000), ("step", 2), ("step", 20)]


@pytest.mark.parametrize(("cache_tokens", "target"), [(10**6, 0.10), (3 * 10**6, 0.17), (10**7, 0.29)])
def test_hit_rate_of_the_conversation_trace(bench, data_dir, cache_tokens, target):
    trace = data_dir / "traces" / "conversation_trace.jsonl"
    result = bench("replay", "--trace", trace, "--cache-tokens", cache_tokens)
    assert result["hit_rate"] >= target
    assert round(result["ideal_hit_rate"], 3) == 0.374


@pytest.mark.parametrize(("pattern", "target"), [("agent/*.json", 0.99), ("conversation_trace.jsonl", 0.95)])
def test_a_hybrid_model_comes_near_the_ideal_on_any_ranks(bench, data_dir, kimi_linear, pattern, target):
    flags = ["--model", kimi_linear, "--trace", *sorted((data_dir / "traces").glob(pattern))]
    one, eight = bench("replay", *flags), bench("replay", *flags, "-dcp", 8, "-tp", 1)
    assert one["hit_rate"] >= target * one["ideal_hit_rate"]
    assert one["missed_no_state_tokens"] > 0
    assert one == eight


@pytest.mark.parametrize("name", ["DeepSeek-V4-Flash", "DeepSeek-V4.1-Flash"])
def test_a_model_with_compressed_rows_comes_near_the_ideal(bench, data_dir, tmp_path, name):
    (tmp_path / "config.json").write_text((data_dir / "configs" / f"{name}.json").read_text())
    result = bench(
        "replay", "--model", tmp_path, "--trace", *sorted((data_dir / "traces").glob("agent/*.json"))
    )
    assert result["hit_rate"] >= 0.99 * result["ideal_hit_rate"]


def test_drafting_costs_a_hybrid_model_at_most_a_token_a_request(bench, data_dir, kimi_linear):
    flags = ["--model", kimi_linear, "--trace", *sorted((data_dir / "traces").glob("agent/*.json"))]
    drafting = ["--hf-overrides", '{"num_nextn_predict_layers": 1}']
    drafting += ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']
    plain, drafted = bench("replay", *flags), bench("replay", *flags, *drafting)
    assert 0 <= plain["hit_tokens"] - drafted["hit_tokens"] <= plain["requests"]


@pytest.mark.parametrize(
    "copies, cache_tokens, even_loads",
    [
        (1, 2_000_000, ["prompt_tokens"]),  # one prompt alone is 1.7 times an engine's computed tokens
        (3, 2_000_000, ["requests", "prompt_tokens", "computed_tokens"]),
        (3, 1_000_000, ["computed_tokens"]),  # six conversations nearly fill an engine each
    ],
)
def test_eight_engines_hit_like_one_with_all_their_memory(bench, data_dir, copies, cache_tokens, even_loads):
    traces = sorted((data_dir / "traces" / "agent").glob("*.json")) * copies
    flags = ["--by-conversation"] if copies > 1 else []
    common = ["replay", "--trace", *traces, "--concurrency", 32, *flags, "--cache-tokens"]
    one, eight = bench(*common, 8 * cache_tokens), bench(*common, cache_tokens, "-dp", 8)
    assert eight["hit_rate"] >= 0.98 * one["hit_rate"]
    assert max(eight[f"peak_to_mean_{load}"] for load in even_loads) <= 1.3
    assert bench(*common, cache_tokens, "-dp", 8, "--ignore-prefixes")["hit_rate"] < 0.8 * one["hit_rate"]


def test_a_request_goes_where_it_fits(bench, tmp_path):
    """The first engine has the start of the second conversation, but no room for both."""
    paths = []
    for number in (1, 2):
        ids = [*range(40), *range(1000 * number, 1000 * number + 60)]
        paths.append(tmp_path / f"{number}.json")
        requests = [{"in": 512 * n, "hash_ids": ids[:n]} for n in range(90, 100)]
        paths[-1].write_text(json.dumps({"block_size": 512, "hash_id_scope": "global", "requests": requests}))
    flags = ["--by-conversation", "--concurrency", 2, "-dp", 2, "--cache-tokens", 512 * 110]
    assert bench("replay", "--trace", *paths, *flags)["hit_tokens"] == 2 * 512 * sum(range(90, 99))


def test_a_long_system_prompt_does_not_keep_all_on_one_idle_engine(bench, tmp_path):
    """Sixteen conversations take turns, and an engine has room for half of them."""
    prompts = [[*range(40), *range(1000 * who, 1000 * who + n)] for n in range(8, 48) for who in range(1, 17)]
    trace = write_lines(tmp_path / "a.jsonl", [(512 * len(ids), ids) for ids in prompts])
    result = bench("replay", "--trace", trace, "-dp", 4, "--cache-tokens", 512 * 420)
    assert result["hit_rate"] >= 0.98 * result["ideal_hit_rate"]


def test_a_lone_conversation_never_moves(bench, tmp_path):
    turns = write_lines(tmp_path / "a.jsonl", [(512 * n, list(range(n))) for n in range(1, 200)])
    result = bench("replay", "--trace", turns, "-dp", 4)
    assert result["hit_rate"] == result["ideal_hit_rate"]
