"""What `ngram` drafting gains on a task that copies from its prompt: repeating a source file.

python bench/copying.py build/latens HuggingFaceTB/SmolLM2-135M-Instruct --device cpu
"""

import inspect
import json
import statistics
import time

from harness import Json, Server, count, make_parser, run_for_json, save

SOURCE = inspect.getsource(run_for_json) + "\n\n" + inspect.getsource(make_parser)
PROMPT = f"{SOURCE}\n\n# The same again:\n\n{SOURCE[:60]}"


def generate(server: Server, tokens: int) -> tuple[float, str]:
    """Tokens a second, and the text."""
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    start = time.perf_counter()
    with server.request("/v1/completions", body) as reply:
        answer = json.load(reply)
    if "choices" not in answer:
        raise SystemExit(f"a request failed: {answer}")
    return tokens / (time.perf_counter() - start), answer["choices"][0]["text"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", help="a Hugging Face folder or repository name")
    parser.add_argument("--output-len", type=count, default=200)
    parser.add_argument("--drafts", type=count, default=4)
    parser.add_argument("--num-iters", type=count, default=3)
    options, flags = parser.parse_known_args()

    drafting = json.dumps({"method": "ngram", "num_speculative_tokens": options.drafts})
    results: Json = {}
    texts = set()
    for name, extra in ("plain", []), ("ngram", ["--speculative-config", drafting]):
        with Server(options.program, options.model, flags + extra) as server:
            generate(server, 1)  # caches the prompt
            runs = [generate(server, options.output_len) for _ in range(options.num_iters)]
        results[name] = statistics.median(rate for rate, _ in runs)
        texts |= {text for _, text in runs}
        print(f"{name:8}{results[name]:8.1f} tokens/s")
    results["same_text"] = len(texts) == 1
    print(f"That is {results['ngram'] / results['plain']:.2f} times as fast.", end=" ")
    print("The texts are the same." if results["same_text"] else "The texts differ.")
    save(options.output_json, results)


if __name__ == "__main__":
    main()
