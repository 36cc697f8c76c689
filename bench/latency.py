"""The whole engine's speed on fixed workloads, each through `latens bench latency`.

python bench/latency.py build/latens deepseek-ai/DeepSeek-V2-Lite --load-format dummy
"""

from typing import NamedTuple

from harness import Json, count, make_parser, run_for_json, save


class Workload(NamedTuple):
    batch_size: int
    depth: int  # tokens already in the cache
    input_len: int
    output_len: int


WORKLOADS = {
    "batch-1": Workload(1, 0, 32, 128),
    "batch-8": Workload(8, 0, 32, 128),
    "batch-64": Workload(64, 0, 32, 128),
    "long-prompt": Workload(1, 0, 8192, 1),
    "agent-turn": Workload(1, 90_000, 640, 128),
}

HEADING = f"""\
{"":12}{"End to end":>12}{"Prefill":>12}{"First token":>13}{"Decode":>12}{"Experts":>10}{"Share of":>11}
{"":12}{"tokens/s":>12}{"tokens/s":>12}{"ms":>13}{"tokens/s":>12}{"a step":>10}{"bandwidth":>11}"""


def format_row(name: str, result: Json) -> str:
    row = f"{name:12}{result['tokens_per_second']:12.1f}{result['prefill_tokens_per_second']:12.0f}"
    row += f"{1e3 * result['time_to_first_token']:13.1f}"
    if result["decode_step_seconds"]:
        row += f"{result['decode_tokens_per_second']:12.1f}{result['decode_step_experts']:10.1f}"
        row += f"{result['decode_bandwidth_share']:11.1%}"
    return row


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", help="a Hugging Face folder or repository name")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--num-iters", type=count, default=3)
    parser.add_argument("--num-iters-warmup", type=int, default=1)
    options, flags = parser.parse_known_args()

    rounds = {"num_iters": options.num_iters, "num_iters_warmup": options.num_iters_warmup}
    results: Json = {}
    for name in options.workloads:
        settings = {**WORKLOADS[name]._asdict(), **rounds}
        own_flags = [f"--{key}={value}" for key, value in settings.items()]
        result = run_for_json(
            options.program, "bench", "latency", f"--model={options.model}", *own_flags, *flags
        )
        if not results:
            print(f"{options.model} on {result['device']}\n{HEADING}")
        print(format_row(name, result), flush=True)
        results[name] = {**settings, **result}
    save(options.output_json, {"model": options.model, "flags": flags, "workloads": results})


if __name__ == "__main__":
    main()
