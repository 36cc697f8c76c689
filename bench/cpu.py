"""Latens beside ik_llama.cpp or llama.cpp on the CPU, with random 16, 8 and 4-bit weights in three shapes.

python bench/cpu.py build/latens --work-dir DIR --ik-llama-cpp DIR

A peer has to be built for this host, as shared libraries. The first run fills the work folder (30 GB) with
GGUF files, each peer's best settings for each workload, and a long context for Latens. Then the engines take
turns, and each figure is the best of its rounds. Rows that the output file has are kept unless they are
measured again, so the work can be done in pieces.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import random_gguf
from cpu_peers import FORMATS, Peer, Workload, compile_program
from harness import Json, Server, count, make_parser, run_for_json, save
from model_shapes import config_of, hybrid

SHAPES = ("v2-lite", "glm-flash", "kimi-linear")
HTTP = "decode-8-http"  # Latens is timed from a client, and the peers still in their own process
BUSY = "decode-busy"  # beside a process that takes a core
WORKLOADS = {
    "decode": Workload(1, 0, 1, 32),
    "decode-16k": Workload(1, 16384, 1, 32),
    "prefill": Workload(1, 0, 512, 1),
    "prefill-16k": Workload(1, 16384, 512, 1),
    "append-16k": Workload(1, 16384, 640, 1),
    "decode-8": Workload(8, 0, 1, 16),
    HTTP: Workload(8, 0, 1, 16),
    BUSY: Workload(1, 0, 1, 8),
}
PEERS = ("llama.cpp", "ik_llama.cpp")


class Latens:
    name = "Latens"

    def __init__(self, program: Path, work: Path, flags: list[str]) -> None:
        self.program, self.work, self.flags = program, work, flags
        self.device, self.bandwidth = "", 0.0  # the most that any run read, in bytes a second

    def engine_flags(self, bits: int) -> list[str]:
        return [
            "--load-format=dummy",
            "--device=cpu",
            *[f"--quantization=int{bits}"] * (bits < 16),
            *self.flags,
        ]

    def latency(self, bits: int, **settings: object) -> Json:
        flags = [f"--{name}={value}" for name, value in settings.items()]
        flags += [f"--model={self.work}", "--num-iters=1", *self.engine_flags(bits)]
        result = run_for_json(self.program, "bench", "latency", *flags)
        self.device, self.bandwidth = result["device"], max(self.bandwidth, result["read_bandwidth"])
        return result

    def context(self, bits: int, depth: int) -> Path:
        """A pool that holds the first `depth` tokens, which are then restored instead of computed."""
        pool = self.work / f"context-{bits}-{depth}"
        if not pool.exists():
            unfinished = pool.with_suffix(".part")
            fill = {"batch_size": 1, "depth": depth, "input_len": 1, "output_len": 1, "num_iters_warmup": 0}
            self.latency(bits, kv_pool=f"file://{unfinished}", **fill)
            unfinished.rename(pool)
        return pool

    def serve(self, workload: Workload, bits: int) -> Json:
        """From the first request to the end of the last streamed reply. A first batch warms up."""
        with Server(self.program, str(self.work), self.engine_flags(bits)) as server:
            for _ in range(2):
                seconds = server.time_streams(workload.sequences, workload.tokens, workload.steps)
        return {"tokens_per_second": workload.sequences * workload.steps / seconds}

    def run(self, workload: Workload, bits: int) -> Json:
        decodes = workload.tokens == 1
        settings: Json = {"batch_size": workload.sequences, "depth": workload.depth}
        settings |= {"input_len": workload.tokens, "output_len": workload.steps + decodes}
        settings["num_iters_warmup"] = 1
        if not decodes:  # in one step, as a peer may
            settings["max_num_batched_tokens"] = workload.tokens
        with tempfile.TemporaryDirectory(dir=self.work) as pool:
            if workload.depth:  # a copy, or the next run would find the timed tokens there too
                shutil.copytree(self.context(bits, workload.depth), pool, dirs_exist_ok=True)
                settings["kv_pool"] = f"file://{pool}"
            result = self.latency(bits, **settings)
        if not decodes:
            return {"tokens_per_second": result["prefill_tokens_per_second"]}
        return {
            "tokens_per_second": result["decode_tokens_per_second"],
            "step_experts": result["decode_step_experts"],
        }


def weight_work(config: Json, workload: Workload) -> tuple[float, float]:
    """The weights that a step reads under uniform routing, and its multiply-adds with them."""
    tokens = workload.sequences * workload.tokens
    routed, chosen, _ = random_gguf.expert_counts(config)
    sampled_only = ("output", f"blk.{config['num_hidden_layers'] - 1}.ffn")
    read = products = 0.0
    for tensor in random_gguf.tensors(config):
        users = workload.sequences if tensor.name.startswith(sampled_only) else tokens
        share = chosen / routed if tensor.name.endswith("_exps") else tensor.name != "token_embd"
        read += math.prod(tensor.shape) * (1 - (1 - share) ** users)
        products += math.prod(tensor.shape) * share * users
    return read, products


def attention_work(config: Json, workload: Workload) -> tuple[float, float]:
    """The cached elements that a step reads, and its multiply-adds in the cheaper of MLA's two forms."""
    latent, rope = config["kv_lora_rank"], config["qk_rope_head_dim"]
    expanded = config["qk_nope_head_dim"] + config["v_head_dim"]
    pairs = workload.tokens * (workload.depth + workload.tokens * workload.steps / 2)
    products = min(
        pairs * (2 * latent + rope), pairs * (expanded + rope) + workload.depth * latent * expanded
    )
    layers = sum(not random_gguf.is_recurrent(config, layer) for layer in range(config["num_hidden_layers"]))
    caches = layers * workload.sequences
    return caches * workload.depth * (latent + rope), caches * config["num_attention_heads"] * products


def limit_of(config: Json, workload: Workload, bits: int, machine: Json) -> Json:
    """The tokens a second that memory or fp32 arithmetic allows, if the whole head is read."""
    weights, weight_products = weight_work(config, workload)
    cached, attention_products = attention_work(config, workload)
    seconds = {
        "bandwidth": (weights * bits / 8 + 2 * cached) / machine["read_bandwidth"],
        "arithmetic": 2 * (weight_products + attention_products) / machine["fp32_peak"],
    }
    bound = max(seconds, key=lambda name: seconds[name])
    return {"bound": bound, "tokens_per_second": workload.sequences * workload.tokens / seconds[bound]}


@contextmanager
def neighbour(busy: bool) -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"]) if busy else None
    try:
        yield
    finally:
        if process:
            process.kill()
            process.wait()


def measure(latens: Latens, peers: list[Peer], name: str, bits: int, rounds: int) -> dict[str, Json]:
    """By engine: its fastest round, with the speeds of all."""
    workload = WORKLOADS[name]
    trials = {peer.name: peer.trials(workload, bits) for peer in peers}
    runs: dict[str, list[Json]] = {engine: [] for engine in (latens.name, *trials)}
    with neighbour(name == BUSY):
        for _ in range(rounds):
            runs[latens.name].append((latens.serve if name == HTTP else latens.run)(workload, bits))
            for peer in peers:
                settings = trials[peer.name][0]["settings"]
                runs[peer.name].append({**peer.run(workload, settings), "settings": settings})
    results = {}
    for engine, own in runs.items():
        speeds = [run["tokens_per_second"] for run in own]
        results[engine] = {
            **own[speeds.index(max(speeds))],
            "rounds": speeds,
            "trials": trials.get(engine, []),
        }
        print(f"{name}, {bits} bits, {engine}: {max(speeds):.1f} tokens/s", file=sys.stderr)
    return results


def ratio(row: Json, peer: str) -> float:
    own: float = row["engines"][Latens.name]["tokens_per_second"]
    return own / float(row["engines"][peer]["tokens_per_second"])


def format_row(row: Json) -> str:
    text = f"{row['shape']:12}{row['workload']:14}{row['bits']:4}  {row['limit']['bound']:10}"
    for engine, result in row["engines"].items():
        speed = result["tokens_per_second"]
        text += f"{speed:14.1f}{speed / row['limit']['tokens_per_second']:7.0%}"
        text += "" if engine == Latens.name else f"{ratio(row, engine):7.2f}"
    return text


def print_results(machine: Json, rows: list[Json]) -> None:
    print(f"{machine['device']}, {machine['threads']} threads")
    bandwidth, peak = machine["read_bandwidth"] / 1e9, machine["fp32_peak"] / 1e9
    print(f"Limits: {bandwidth:.1f} GB/s, {peak:.0f} GFLOP/s in fp32")
    print("Tokens a second, their share of the limit, and the ratio of Latens to each peer")
    peers = [name for name in PEERS if any(name in row["engines"] for row in rows)]
    titles = "".join(f"{name:>14}{'Share':>7}{'Ratio':>7}" for name in peers)
    print(f"{'':26}Bits  {'Limit':10}{Latens.name:>14}{'Share':>7}{titles}")
    print("\n".join(map(format_row, rows)))
    for peer in peers:
        shared = [row for row in rows if peer in row["engines"]]
        deep = [row for row in shared if WORKLOADS[row["workload"]].depth]
        for name, some in ("rows", shared), ("rows with a long context", deep):
            if ratios := [ratio(row, peer) for row in some]:
                mean = statistics.geometric_mean(ratios)
                print(
                    f"Beside {peer}, {len(some)} {name}: geometric mean {mean:.2f}, least {min(ratios):.2f}"
                )


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = make_parser(__doc__)
    parser.add_argument("--work-dir", type=Path, required=True, metavar="DIR")
    for peer in PEERS:
        flag = "--" + peer.replace("_", "-").replace(".", "-")
        parser.add_argument(flag, dest=peer, type=Path, metavar="DIR", help=f"{peer}, installed or built")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--bits", nargs="+", type=int, choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--layers", type=count, default=4)
    parser.add_argument("--hf-overrides", type=json.loads, default={}, metavar="JSON")
    parser.add_argument("--threads", type=count, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--num-iters", type=count, default=3, help="rounds")
    return parser.parse_known_args()


def cut_config(shape: str, layers: int) -> Json:
    """In bf16, whatever the shape is served in on a GPU."""
    config = config_of(shape, {"num_hidden_layers": layers})
    config.pop("quantization_config", None)
    kda = config.get("linear_attn_config")
    return config | hybrid(layers, kda["num_heads"]) if kda else config


def open_work_folder(work: Path, config: Json) -> None:
    """All that the folder keeps depends on the config."""
    kept = work / "config.json"
    if kept.exists() and json.loads(kept.read_text()) != config:
        raise SystemExit(f"{work} was made for another model; choose another --work-dir")
    work.mkdir(parents=True, exist_ok=True)
    kept.write_text(json.dumps(config))


def fp32_peak(work: Path, threads: int) -> float:
    program = compile_program("cpu_peak.c", work / "cpu_peak", "-march=native", "-fopenmp")
    return float(subprocess.check_output([program, str(threads)]))


def measure_shape(options: argparse.Namespace, flags: list[str], shape: str, results: Json) -> None:
    """Replaces or adds rows. The machine's rates are the highest that any piece measured."""
    work, threads, machine = options.work_dir.resolve() / shape, options.threads, results["machine"]
    config = cut_config(shape, options.layers) | options.hf_overrides
    open_work_folder(work, config)
    latens = Latens(options.program, work, [f"--threads={threads}", *flags])
    roots = {name: root for name in PEERS if (root := vars(options)[name])}
    runnable = config["model_type"] in random_gguf.MODEL_TYPES
    peers = [Peer(name, root, work, config, threads) for name, root in roots.items() if runnable]
    for bits in options.bits:
        for name in options.workloads:
            row = {"shape": shape, "workload": name, "bits": bits}
            others = [old for old in results["rows"] if any(old[key] != row[key] for key in row)]
            results["rows"] = [
                *others,
                row | {"engines": measure(latens, peers, name, bits, options.num_iters)},
            ]
    for peer in peers:
        peer.close()
    if not latens.device:  # only servers ran, and they do not measure the machine
        latens.run(WORKLOADS["decode"], options.bits[0])
    machine["device"] = latens.device
    machine["read_bandwidth"] = max(machine["read_bandwidth"], latens.bandwidth)
    machine["fp32_peak"] = max(machine["fp32_peak"], fp32_peak(work, threads))


def earlier_results(options: argparse.Namespace, flags: list[str]) -> Json:
    method = {"threads": options.threads, "layers": options.layers, "overrides": options.hf_overrides}
    method["flags"] = flags
    if not options.output_json or not options.output_json.exists():
        return {"method": method, "machine": {"read_bandwidth": 0, "fp32_peak": 0}, "rows": []}
    results: Json = json.loads(options.output_json.read_text())
    if results.get("method") != method:
        raise SystemExit(f"{options.output_json} was measured in another way; remove it, or name another")
    return results


def main() -> None:
    options, flags = parse()
    results = earlier_results(options, flags)
    for shape in options.shapes:
        measure_shape(options, flags, shape, results)
    rows, order = results["rows"], list(WORKLOADS)
    rows.sort(key=lambda row: (SHAPES.index(row["shape"]), -row["bits"], order.index(row["workload"])))
    for row in rows:
        config = cut_config(row["shape"], options.layers) | options.hf_overrides
        row["limit"] = limit_of(config, WORKLOADS[row["workload"]], row["bits"], results["machine"])
    print_results(results["machine"] | results["method"], rows)
    save(options.output_json, results)


if __name__ == "__main__":
    main()
