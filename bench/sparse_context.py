"""Decode step time as the context grows, with sparse attention and with dense.

    python bench/sparse_context.py build/latens FOLDER --output-json bench/results/sparse_context.json \\
        --kv-cache-memory-bytes 2G
    python bench/plot.py --results bench/results/sparse_context.json \\
        --output docs/reference/sparse-context.svg

FOLDER needs only DeepSeek-V3.2's config.json, since the weights are dummies. The dense model is the same
config read as DeepSeek-V3, which differs in having no indexer. The requests share their context, so
that it is computed once.
"""

import argparse
import json

from harness import Json, count, make_parser, run_for_json, save

MODEL_TYPES = {"sparse": "deepseek_v32", "dense": "deepseek_v3"}
CONTEXTS = [1024 * k for k in (4, 32, 80, 160)]


def time_decoding(options: argparse.Namespace, flags: list[str], model_type: str, context: int) -> Json:
    """`context` is the length at which the requests end, so that the model's own limit can be measured."""
    overrides = {"model_type": model_type, "num_hidden_layers": options.layers}
    return run_for_json(
        options.program,
        *("bench", "latency", f"--model={options.model}", "--load-format=dummy"),
        f"--hf-overrides={json.dumps(overrides)}",
        f"--max-model-len={max(options.contexts)}",
        f"--batch-size={options.batch_size}",
        f"--max-num-seqs={options.batch_size}",
        f"--depth={context - 1 - options.output_len}",
        "--shared-prefix",
        "--input-len=1",
        f"--output-len={options.output_len}",
        f"--num-iters={options.num_iters}",
        "--num-iters-warmup=1",
        *flags,
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", help="a folder or repository with a config.json of type deepseek_v32")
    parser.add_argument("--contexts", type=count, nargs="+", default=CONTEXTS, metavar="TOKENS")
    parser.add_argument("--layers", type=count, default=4)
    parser.add_argument("--batch-size", type=count, default=32)
    parser.add_argument("--output-len", type=count, default=32, help="steps in each timed run")
    parser.add_argument("--num-iters", type=count, default=1, help="timed runs at each context")
    options, flags = parser.parse_known_args()
    if not 2 <= options.output_len < min(options.contexts):
        parser.error("--output-len must be at least 2, and less than every context")

    results: Json = {"layers": options.layers, "batch_size": options.batch_size, "flags": flags, "rows": []}
    print(f"{'context':>8} {'sparse ms':>10} {'dense ms':>10}")
    for context in sorted(options.contexts):
        row: Json = {"context": context}
        for attention, model_type in MODEL_TYPES.items():
            measured = time_decoding(options, flags, model_type, context)
            results["device"] = measured["device"]
            row[f"{attention}_ms"] = round(1e3 * measured["decode_step_seconds"], 4)
        print(f"{context:8} {row['sparse_ms']:10.3f} {row['dense_ms']:10.3f}", flush=True)
        results["rows"].append(row)
    save(options.output_json, results)


if __name__ == "__main__":
    main()
