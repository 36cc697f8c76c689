"""The cost of HTTP: a batch of streamed completions beside the same batch in `latens bench latency`.

python bench/serving.py build/latens MODEL --load-format dummy
"""

import statistics

from harness import Server, count, make_parser, run_for_json, save


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", help="a Hugging Face folder or repository name")
    parser.add_argument("--input-len", type=count, default=32)
    parser.add_argument("--output-len", type=count, default=128)
    parser.add_argument("--batch-size", type=count, default=64)
    parser.add_argument("--num-iters", type=count, default=5)
    parser.add_argument("--num-iters-warmup", type=int, default=1)
    options, flags = parser.parse_known_args()

    names = ["input_len", "output_len", "batch_size", "num_iters", "num_iters_warmup"]
    workload = {name: getattr(options, name) for name in names}
    workload_flags = [f"--{name}={value}" for name, value in workload.items()]
    offline = run_for_json(
        options.program, "bench", "latency", f"--model={options.model}", *workload_flags, *flags
    )
    with Server(options.program, options.model, flags) as server:
        latencies = [
            server.time_streams(options.batch_size, options.input_len, options.output_len)
            for _ in range(options.num_iters_warmup + options.num_iters)
        ][options.num_iters_warmup :]

    tokens = options.batch_size * options.output_len
    cost = statistics.mean(latencies) / offline["avg_latency"] - 1
    print(f"{offline['device']}: {options.batch_size} streams, ", end="")
    print(f"{options.input_len} tokens in, {options.output_len} out")
    for name, times in ("Offline", offline["latencies"]), ("HTTP", latencies):
        mean = statistics.mean(times)
        print(f"{name:8}{tokens / mean:9.1f} tokens/s, {mean:.4f} s ({min(times):.4f} to {max(times):.4f})")
    print(f"HTTP adds {cost:.1%}. The server was ready {server.ready_seconds:.2f} s after exec.")
    results = {
        "device": offline["device"],
        **workload,
        "offline_latencies": offline["latencies"],
        "http_latencies": latencies,
        "http_cost": cost,
        "ready_seconds": server.ready_seconds,
    }
    save(options.output_json, results)


if __name__ == "__main__":
    main()
