"""Latens beside llama.cpp on the CPU, with random weights of 16, 8 and 4 bits in DeepSeek-V2-Lite's shape.

python bench/cpu.py build/latens DeepSeek-V2-Lite/config.json --work-dir DIR --llama-cpp DIR

A peer has to be built for this host, as shared libraries. The first run fills the work folder (14 GB) with
GGUF files, each peer's best settings for each workload, and a long context for Latens. Then the engines take
turns, and each figure is the best of its rounds.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import random_gguf
from cpu_peers import FORMATS, Peer, Workload, compile_program
from harness import Json, count, make_parser, run_for_json, save

BUSY = "decode-busy"  # beside a process that takes a core
WORKLOADS = {
    "decode": Workload(1, 0, 1, 32),
    "decode-16k": Workload(1, 16384, 1, 32),
    "prefill": Workload(1, 0, 512, 1),
    "prefill-16k": Workload(1, 16384, 512, 1),
    "append-16k": Workload(1, 16384, 640, 1),
    "decode-8": Workload(8, 0, 1, 16),
    BUSY: Workload(1, 0, 1, 8),
}
PEERS = ("llama.cpp", "ik_llama.cpp")


class Latens:
    name = "Latens"

    def __init__(self, program: Path, work: Path, flags: list[str]) -> None:
        self.program, self.work, self.flags = program, work, flags
        self.device, self.bandwidth = "", 0.0  # the most that any run read, in bytes a second

    def latency(self, bits: int, **settings: object) -> Json:
        flags = [f"--{name}={value}" for name, value in settings.items()]
        flags += [f"--model={self.work}", "--load-format=dummy", "--device=cpu", "--num-iters=1"]
        flags += [f"--quantization=int{bits}"] * (bits < 16)
        result = run_for_json(self.program, "bench", "latency", *flags, *self.flags)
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

    def run(self, workload: Workload, bits: int) -> Json:
        decodes = workload.tokens == 1
        settings: Json = {"batch_size": workload.sequences, "depth": workload.depth}
        settings |= {"input_len": workload.tokens, "output_len": workload.steps + decodes}
        settings["num_iters_warmup"] = int(not workload.depth)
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
    chosen = config["num_experts_per_tok"] / config["n_routed_experts"]
    sampled_only = ("output", f"blk.{config['num_hidden_layers'] - 1}.ffn")
    read = products = 0.0
    for tensor in random_gguf.tensors(config):
        users = workload.sequences if tensor.name.startswith(sampled_only) else tokens
        share = chosen if tensor.name.endswith("_exps") else tensor.name != "token_embd"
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
    caches = config["num_hidden_layers"] * workload.sequences
    return caches * workload.depth * (latent + rope), caches * config["num_attention_heads"] * products


def limit_of(config: Json, workload: Workload, bits: int, machine: Json) -> Json:
    """The tokens a second that memory or fp32 arithmetic allows, whichever is fewer."""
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
            runs[latens.name].append(latens.run(workload, bits))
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


def format_row(row: Json) -> str:
    text = f"{row['workload']:13}{row['bits']:4}  {row['limit']['bound']:10}"
    own = row["engines"][Latens.name]["tokens_per_second"]
    for engine, result in row["engines"].items():
        speed = result["tokens_per_second"]
        text += f"{speed:14.1f}{speed / row['limit']['tokens_per_second']:7.0%}"
        text += "" if engine == Latens.name else f"{own / speed:7.2f}"
    return text


def print_results(machine: Json, rows: list[Json]) -> None:
    print(f"{machine['device']}, {machine['threads']} threads")
    print(f"Limits: {machine['read_bandwidth'] / 1e9:.1f} GB/s, {machine['fp32_peak'] / 1e9:.0f} GFLOP/s")
    print("Tokens a second, their share of the limit, and the ratio of Latens to each peer")
    peers = "".join(f"{name:>14}{'Share':>7}{'Ratio':>7}" for name in rows[0]["engines"] if name in PEERS)
    print(f"{'':13}Bits  {'Limit':10}{Latens.name:>14}{'Share':>7}{peers}")
    print("\n".join(map(format_row, rows)))


def print_slowdowns(rows: list[Json]) -> None:
    alone = {row["bits"]: row["engines"] for row in rows if row["workload"] == "decode"}
    for row in rows:
        if row["workload"] == BUSY and row["bits"] in alone:
            for engine, busy in row["engines"].items():
                slowdown = alone[row["bits"]][engine]["tokens_per_second"] / busy["tokens_per_second"]
                print(f"A busy process slows {engine}'s {row['bits']}-bit decode {slowdown:.1f} times")


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = make_parser(__doc__)
    parser.add_argument("config", type=Path, help="DeepSeek-V2-Lite's config.json")
    parser.add_argument("--work-dir", type=Path, required=True, metavar="DIR")
    for peer in PEERS:
        flag = "--" + peer.replace("_", "-").replace(".", "-")
        parser.add_argument(flag, dest=peer, type=Path, metavar="DIR", help=f"{peer}, installed or built")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--bits", nargs="+", type=int, choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--layers", type=count, default=4)
    parser.add_argument("--threads", type=count, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--num-iters", type=count, default=3, help="rounds")
    return parser.parse_known_args()


def open_work_folder(work: Path, config_path: Path, layers: int) -> Json:
    """Returns the config, cut to `layers`. All that the folder keeps depends on it."""
    try:
        config: Json = {**json.loads(config_path.read_text()), "num_hidden_layers": layers}
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read {config_path}: {error}") from None
    if config.get("model_type") != "deepseek_v2" or config.get("q_lora_rank"):
        raise SystemExit(
            f"{config_path} is not like DeepSeek-V2-Lite's, the one shape that is written as GGUF"
        )
    kept = work / "config.json"
    if kept.exists() and json.loads(kept.read_text()) != config:
        raise SystemExit(f"{work} was made for another model; choose another --work-dir")
    work.mkdir(parents=True, exist_ok=True)
    kept.write_text(json.dumps(config))
    return config


def fp32_peak(work: Path, threads: int) -> float:
    program = compile_program("cpu_peak.c", work / "cpu_peak", "-march=native", "-fopenmp")
    return float(subprocess.check_output([program, str(threads)]))


def main() -> None:
    options, flags = parse()
    work, threads = options.work_dir.resolve(), options.threads
    config = open_work_folder(work, options.config, options.layers)
    latens = Latens(options.program, work, [f"--threads={threads}", *flags])
    peers = [Peer(name, root, work, config, threads) for name in PEERS if (root := vars(options)[name])]
    rows: list[Json] = [
        {"workload": name, "bits": bits, "engines": measure(latens, peers, name, bits, options.num_iters)}
        for bits in options.bits
        for name in options.workloads
    ]
    machine = {"device": latens.device, "threads": threads, "read_bandwidth": latens.bandwidth}
    machine["fp32_peak"] = fp32_peak(work, threads)
    for row in rows:
        row["limit"] = limit_of(config, WORKLOADS[row["workload"]], row["bits"], machine)
    print_results(machine, rows)
    print_slowdowns(rows)
    save(options.output_json, {"machine": machine, "layers": options.layers, "flags": flags, "rows": rows})


if __name__ == "__main__":
    main()
