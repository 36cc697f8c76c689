"""A prefix outlives eviction and restarts in the pool, and a broken store costs only time."""

import hashlib
import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from parity import AS_IDS, check, check_together, drafting, load_cases
from redis_server import RedisServer
from safetensors.numpy import load_file, save_file
from serving import wait_for

pytestmark = pytest.mark.device
HEADER = 64


def folder_pool(path):
    return "--kv-pool", f"file://{path}"


def values(path):
    return {file.stem: file.read_bytes()[HEADER:] for file in path.glob("*/*.kv")}


def forget(server):
    server.settle_pool()
    server.http.post("/reset_prefix_cache").raise_for_status()


def failures(server):
    return server.metric("latens:kv_pool_store_failures_total")


@pytest.mark.parametrize(
    "name, mtp, first, second",
    [
        ("deepseek_v3", False, "", "-tp 3 -dcp 3 --cp-kv-cache-interleave-size 16"),
        ("glm_moe_dsa", False, "-tp 2 -dcp 2 --block-size 256", "-pp 2 --block-size 1"),
        ("kimi_linear-odd", False, "-tp 2 -dcp 2", ""),
        ("llama", False, "-tp 4 -dcp 2", "-tp 2"),
        ("qwen3-windows", False, "-tp 2 -dcp 2 --block-size 256", "-pp 2"),
        ("qwen2-windows", False, "--block-size 2", "--max-num-batched-tokens 5"),
        ("dense-mtp", True, "", ""),
        ("sparse-mtp", True, "", "-tp 2 -dcp 2"),
        ("hybrid-mtp", True, "-pp 2", "-pp 2 -tp 2"),
    ],
)
def test_another_server_goes_on_where_one_stopped(serve, oracle, tmp_path, name, mtp, first, second):
    """A resend and a next turn hit as on the first server, and are drafted for as well."""
    case, lost = load_cases(oracle / name)["len300"], int(mtp and "hybrid" not in name)
    flags = [*folder_pool(tmp_path), "--threads", 1, *(drafting("mtp") if mtp else [])]

    def accepted(server):
        return server.metric("vllm:spec_decode_num_accepted_tokens_total") if mtp else 0

    with serve(oracle / name, *flags, *first.split()) as server:
        assert check(server, case, count=10) == 0
        cold = accepted(server)
    with serve(oracle / name, *flags, *second.split()) as server:
        assert check(server, case, count=10) == 299 - lost
        assert accepted(server) == cold
        forget(server)
        assert check(server, case, given=14) == 309 - lost
        assert server.metric("latens:kv_pool_hit_tokens_total", tier="store") == 299 + 309 - 2 * lost
        assert server.metric("vllm:external_prefix_cache_queries_total") == 300 + 314
        assert failures(server) == 0


@pytest.mark.parametrize("name, cache", [("sparse-mtp", "fp8_ds_mla"), ("hybrid-mtp", "auto")])
def test_every_restored_cache_equals_the_original(serve, oracle, tmp_path, name, cache):
    """A server on other ranks restores a prompt, loses the store, and writes the prompt out again."""
    prompt = load_cases(oracle / name)["len300"]["prompt"]
    flags = [*folder_pool(tmp_path / "pool"), *drafting("mtp"), "--kv-cache-dtype", cache, "--threads", 1]
    with serve(oracle / name, *flags) as server:
        server.complete(prompt, max_tokens=1)
    original = values(tmp_path / "pool")
    with serve(oracle / name, *flags, "-tp", 2, "-dcp", 2, "--block-size", 4) as server:
        server.complete([*prompt, 5], max_tokens=1)
        server.settle_pool()
        shutil.rmtree(tmp_path / "pool")
        assert (
            server.complete([*prompt, 5], max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]
            >= 299
        )
    again = values(tmp_path / "pool")
    both = original.keys() & again.keys()
    assert len(both) >= len(original) / 2 and all(original[key] == again[key] for key in both)


@pytest.mark.parametrize("name", ["deepseek_v32", "kimi_linear"])
def test_host_memory_keeps_what_the_device_forgets(serve, oracle, name):
    cases = load_cases(oracle / name)
    with serve(oracle / name, "--kv-offloading-size", 0.05) as server:
        check(server, cases["len300"], count=5)
        check(server, cases["len50"], count=5)
        forget(server)
        assert check_together(server, [cases["len300"], cases["len300"], cases["len50"]], salted=False) == [
            299,
            299,
            49,
        ]
        assert server.metric("latens:kv_pool_hit_tokens_total", tier="host") >= 299 + 49
        forget(server)
        whole_chunks = server.complete(cases["len300"]["prompt"][:280], max_tokens=1)["usage"]
        assert whole_chunks["prompt_tokens_details"]["cached_tokens"] == (0 if "kimi" in name else 256)


def test_little_host_memory_keeps_the_beginning(serve, oracle):
    case = load_cases(oracle / "qwen2")["len1300"]
    with serve(oracle / "qwen2", "--kv-offloading-size", 0.0025) as server:  # three chunks
        check(server, case)
        forget(server)
        assert check(server, case) == 3 * 256


def small_cache(build_dir, model, tmp_path):
    """Flags for a cache of 1,024 tokens."""
    flags = ["--max-model-len", "1000", "--block-size", "16", "--dtype", "float32"]
    plan = [build_dir / "latens", "plan", model, "--device-memory", "8", "--output-json", tmp_path / "plan"]
    subprocess.run([*plan, *flags], check=True, capture_output=True)
    made = json.loads((tmp_path / "plan").read_text())
    return [*flags, "--kv-cache-memory-bytes", 1024 * made["cache_bytes"] // made["cache_tokens"]]


def test_a_prefix_evicted_while_its_request_waits_comes_from_the_store(serve, oracle, build_dir, tmp_path):
    model, prompt = oracle / "qwen2", load_cases(oracle / "qwen2")["len1300"]["prompt"]
    with serve(model, *small_cache(build_dir, model, tmp_path), *folder_pool(tmp_path / "pool")) as server:
        server.complete(prompt[:520], max_tokens=1)
        server.settle_pool()
        # The first leaves no room for the second, and then grows into its prefix.
        usage = server.complete([prompt[700:1200], prompt[:540]], max_tokens=400, ignore_eos=True)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 520


def test_a_preempted_request_comes_back_from_the_store(serve, oracle, build_dir, tmp_path):
    model, prompt = oracle / "qwen2", load_cases(oracle / "qwen2")["len1300"]["prompt"]
    prompts, fields = [prompt[:400], prompt[400:800]], {"max_tokens": 500, "ignore_eos": True} | AS_IDS
    with serve(model, *small_cache(build_dir, model, tmp_path), *folder_pool(tmp_path / "pool")) as server:
        second = server.complete(prompts, **fields)["choices"][1]
        assert server.metric("vllm:num_preemptions_total") > 0
        assert server.metric("latens:kv_pool_store_read_bytes_total") > 0
        alone = server.complete(prompts[1], cache_salt="alone", **fields)["choices"][0]
    assert second["token_ids"] == alone["token_ids"]


def test_a_chat_s_generation_prefix_is_a_mark(serve, oracle, tmp_path):
    messages = load_cases(oracle / "kimi_linear")["chat"]["messages"]
    with serve(oracle / "kimi_linear", *folder_pool(tmp_path)) as server:
        stable = server.post("/tokenize", messages=messages, add_generation_prompt=False)["count"]
        server.post("/v1/chat/completions", messages=messages, max_tokens=3)
        forget(server)
        later = server.post("/v1/chat/completions", messages=[*messages, messages[-1]], max_tokens=1)
    assert later["usage"]["prompt_tokens_details"]["cached_tokens"] == stable


def test_only_the_same_model_settings_and_salt_hit(serve, oracle, tmp_path):
    original, prompt = oracle / "qwen2-odd", list(range(5, 45))
    tuned, resaved = (shutil.copytree(original, tmp_path / name) for name in ("tuned", "resaved"))
    weights = load_file(tuned / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][7, 3] += 0.5
    save_file(weights, tuned / "model.safetensors")
    config = json.loads((resaved / "config.json").read_text())
    (resaved / "config.json").write_text(json.dumps(dict(reversed(config.items())) | {"unused": None}))

    def hit(model, *flags, **fields):
        with serve(model, *folder_pool(tmp_path / "pool"), *flags) as server:
            return server.complete(prompt, max_tokens=1, **fields)["usage"]["prompt_tokens_details"][
                "cached_tokens"
            ]

    rope = json.dumps({"rope_parameters": config["rope_parameters"] | {"rope_theta": 5e5}})
    assert [hit(original), hit(tuned), hit(original, cache_salt="other")] == [0, 0, 0]
    for flags in (
        ["--kv-cache-dtype", "fp8"],
        ["--dtype", "bfloat16"],
        ["-q", "fp8"],
        ["-q", "int8"],
        ["-q", "int4"],
        ["--hf-overrides", rope],
    ):
        assert hit(original, *flags) == 0
    assert hit(resaved) == 39


def test_keys_and_values_are_as_documented(serve, oracle, tmp_path):
    """This spells out docs/reference/pool-format.md. Stored values depend on it, so it never changes."""
    import xxhash

    def then(key, data):
        return hashlib.sha256(key + (data.encode() + b"\0" if isinstance(data, str) else data)).digest()

    def mix(key, value):
        if isinstance(value, dict):
            for name in sorted(name for name in value if value[name] is not None):
                key = mix(then(key, name), value[name])
        for item in value if isinstance(value, list) else []:
            key = mix(key, item)
        words = {dict: "object", list: "array", type(None): "null", bool: json.dumps(value), str: value}
        return then(key, words[type(value)] if type(value) in words else struct.pack("<d", value))

    model, zero, prompt = oracle / "qwen2-odd", bytes(32), list(range(5, 305))
    key = mix(then(zero, "latens pool 1"), json.loads((model / "config.json").read_text()))
    total, weights = 0, load_file(model / "model.safetensors")
    for name, tensor in weights.items():
        total ^= int.from_bytes(then(then(zero, name), xxhash.xxh3_128_digest(tensor.tobytes())))
    for part in ("float32", "none", "auto", total.to_bytes(32), b"tenant"):
        key = then(key, part)
    chunk = then(key, struct.pack("<256i", *prompt[:256]))
    prefixes = {chunk: 256} | {
        then(chunk, struct.pack(f"<{n}i", *prompt[256 : 256 + n])): n for n in (43, 44)
    }
    caches = [then(zero, f"keys and values {layer}") for layer in range(3)]

    with serve(model, *folder_pool(tmp_path)) as server:
        server.complete(prompt, max_tokens=1, cache_salt="tenant")
    stored = values(tmp_path)
    sizes = {
        then(prefix, cache).hex(): rows * 2 * 38 * 4 for prefix, rows in prefixes.items() for cache in caches
    }
    assert {key: len(value) for key, value in stored.items()} == sizes
    x = weights["model.embed_tokens.weight"][prompt[255]]
    x = x / ((x * x).mean() + 1e-6) ** 0.5 * weights["model.layers.0.input_layernorm.weight"]
    value = (
        weights["model.layers.0.self_attn.v_proj.weight"] @ x
        + weights["model.layers.0.self_attn.v_proj.bias"]
    )
    assert struct.unpack("<38f", stored[then(chunk, caches[0]).hex()][-38 * 4 :]) == pytest.approx(
        value, abs=1e-4
    )


@pytest.mark.parametrize("layout", ["", "-tp 2 -dcp 2"])
def test_a_store_that_fails_costs_only_time(serve, oracle, layout):
    case = load_cases(oracle / "kimi_linear")["len70"]
    with RedisServer(password="p@ss") as redis:
        redis.kill()
        flags = ["--kv-pool", redis.url, "--kv-pool-timeout", 1, "--threads", 1, *layout.split()]
        with serve(oracle / "kimi_linear", *flags) as server:

            def hit():
                cached = check(server, case, count=2)
                forget(server)
                return cached

            assert [hit(), hit()] == [0, 0] and "the pool has failed" in server.log()
            redis.restart()
            assert [hit(), hit()] == [0, 69] and "the pool is back" in server.log()
            redis.freeze()
            with server.send(
                "/v1/completions", prompt=case["prompt"], max_tokens=1
            ):  # it leaves while waiting
                server.wait_for_metric("vllm:num_requests_waiting", 1)
            assert hit() == 0
            redis.thaw()
            wait_for(lambda: server.log().count("the pool is back") == 2, "a probe")
            assert hit() == 69
            for key in redis.list_keys():
                redis.set(key, redis.get(key)[:-1] + b"\x7f")
            before = failures(server)
            assert [hit(), hit()] == [0, 69] and failures(server) > before
            redis.command("FLUSHALL")
            redis.command("CONFIG", "SET", "maxmemory", "1")
            assert [hit(), hit()] == [0, 0]
            assert server.metric("latens:kv_cache_pages_in_use") == 0
            assert server.metric("latens:kv_pool_host_bytes_in_use") == 0
            assert "p@ss" not in server.log()


def test_a_frozen_store_costs_one_timeout(serve_toy):
    """The store is asked again only by a probe, so no later request finds it failing."""
    prompt = [5 + i % 300 for i in range(600)]

    def hit(prompt):
        return server.complete(prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    with RedisServer() as redis, serve_toy("--kv-pool", redis.url, "--kv-pool-timeout", 1) as server:
        hit(prompt)
        server.settle_pool()
        redis.freeze()
        assert hit([9, 9, 9]) == 0
        wait_for(lambda: failures(server), "the lookup to fail")
        assert [hit([8, 8, 8]), hit(prompt), hit([7, *prompt])] == [0, 599, 0]
        assert failures(server) == 1 and server.metric("latens:kv_pool_store_pending_saves") == 0
        redis.thaw()
        wait_for(lambda: "the pool is back" in server.log(), "a probe")
        forget(server)
        assert hit(prompt) == 599
        redis.command("CONFIG", "SET", "maxmemory", "1")
        for first in range(10, 15):
            hit([first, *prompt])
            server.settle_pool()
        assert [server.log().count(text) for text in ("has failed", "is back", "takes no more")] == [1, 1, 1]


@pytest.mark.parametrize("source", ["variable", "flag"])
def test_a_password_stays_out_of_the_process_list(serve_toy, source):
    with RedisServer(password="hunter2") as redis:
        flags, env = (
            ([], {"LATENS_KV_POOL": redis.url}) if source == "variable" else (["--kv-pool", redis.url], {})
        )
        with serve_toy(*flags, *(["-tp", 2] if flags else []), env=env) as server:
            server.complete([5, 6, 7], max_tokens=1)
            wait_for(redis.list_keys, "a value")
            family = [server.process.pid]
            for pid in family:
                family += Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
                assert b"hunter2" not in Path(f"/proc/{pid}/cmdline").read_bytes()


def test_a_frozen_store_holds_up_no_running_request(serve, oracle):
    with (
        RedisServer() as redis,
        serve(oracle / "qwen2", "--kv-pool", redis.url, "--kv-pool-timeout", 100) as server,
    ):
        with server.send("/v1/completions", prompt=[9], max_tokens=1500, ignore_eos=True) as running:
            wait_for(lambda: server.metric("vllm:generation_tokens_total"), "the first token")
            redis.freeze()
            with server.send("/v1/completions", prompt=[8, 7], max_tokens=1):
                assert running.recv(12) == b"HTTP/1.1 200"
                assert server.metric("vllm:num_requests_waiting") == 1
        redis.kill()


def test_a_server_killed_while_saving_leaves_nothing_wrong(serve, oracle, tmp_path):
    case = load_cases(oracle / "deepseek_v2")["len1300"]
    server = serve(oracle / "deepseek_v2", *folder_pool(tmp_path), "--max-num-batched-tokens", 256)
    with server.send("/v1/completions", prompt=case["prompt"], max_tokens=1):
        wait_for(lambda: len(list(tmp_path.glob("*/*.kv"))) > 3, "the second chunk")
        server.close()
    with serve(oracle / "deepseek_v2", *folder_pool(tmp_path)) as server:
        assert check(server, case) >= 256


def test_a_prefill_server_feeds_a_decode_server(serve, oracle, tmp_path):
    model, cases = oracle / "kimi_linear", load_cases(oracle / "kimi_linear")

    def start(role):
        return serve(model, *folder_pool(tmp_path), "--kv-transfer-config", json.dumps({"kv_role": role}))

    with start("kv_producer") as prefill, start("kv_consumer") as decode:
        example = Path(__file__).parents[2] / "examples" / "prefill_decode.py"
        request = json.dumps(
            {"prompt": cases["len300"]["prompt"], "temperature": 0, "max_tokens": 24} | AS_IDS
        )
        reply = json.loads(
            subprocess.check_output([sys.executable, example, prefill.url, decode.url, request])
        )
        assert reply["choices"][0]["token_ids"] == cases["len300"]["output"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 299
        assert decode.metric("latens:kv_pool_store_written_bytes_total") == 0
        forget(prefill)
        assert check(prefill, cases["len300"], count=1) == 0


@pytest.mark.parametrize(
    "flags, complaint",
    [
        ("--kv-pool ftp://x", "file://"),
        ("--kv-offloading-size 0.00001", "must be at least"),
        ("--kv-offloading-size 1 --no-enable-prefix-caching", "needs the prefix cache"),
        ('--kv-transfer-config {"kv_role":"kv_both"}', "add --kv-pool"),
        ('--kv-transfer-config {"kv_role":"both"}', "'kv_role' must be"),
    ],
)
def test_a_pool_that_cannot_work_is_refused(build_dir, oracle, flags, complaint):
    command = [build_dir / "latens", "run", oracle / "qwen2", "a", "--device", "cpu", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and complaint in result.stderr
