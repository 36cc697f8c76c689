"""Time from exec to the first token of `latens run` on the CPU, and peak resident memory.

    python bench/startup.py build/latens

Memory is set beside a budget of the weights, the cache in use and 200 MB: for `latens run`, and for a
server that has answered one long prompt and then many clients at once.
"""

import statistics
import subprocess
import time
from pathlib import Path

from harness import Json, Server, count, make_parser, run_for_json, save, wait_for_peak_bytes

PROMPT = "Why is the sky blue?"
ALLOWANCE_BYTES = 200e6
CLIENT_INPUT_LEN, CLIENT_OUTPUT_LEN = 32, 16


def run_once(program: Path, model: str, flags: list[str]) -> tuple[float, int]:
    """Seconds until the first byte of the answer, and peak resident bytes."""
    command = [str(program), "run", model, PROMPT, "--max-tokens=8", "--temperature=0", *flags]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        log = process.stderr.read()
        peak_bytes = wait_for_peak_bytes(process)
    if process.returncode:
        raise SystemExit(log.decode(errors="replace").rstrip())
    return seconds, peak_bytes


def report_memory(name: str, peak_bytes: int, plan: Json, cached_tokens: int) -> Json:
    weights = plan["weight_bytes"]
    cache = plan["cache_bytes"] * min(1, cached_tokens / plan["cache_tokens"])
    budget = weights + cache + ALLOWANCE_BYTES
    print(
        f"{name:6} peaks at {peak_bytes / 1e6:.0f} MB, {'within' if peak_bytes <= budget else 'OVER'} "
        f"{budget / 1e6:.0f} MB: weights {weights / 1e6:.0f} + cache {cache / 1e6:.0f} "
        f"+ {ALLOWANCE_BYTES / 1e6:.0f}"
    )
    return {"peak_bytes": peak_bytes, "budget_bytes": round(budget)}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--num-iters", type=count, default=5, help="runs, of which the median counts")
    parser.add_argument("--input-len", type=count, default=4096, help="tokens in the long prompt")
    parser.add_argument("--clients", type=count, default=64)
    options, flags = parser.parse_known_args()
    flags.append("--device=cpu")  # on a GPU, the weights and the cache are not the process's memory

    run_once(options.program, options.model, flags)  # downloads the model, and warms the disk's cache
    runs = [run_once(options.program, options.model, flags) for _ in range(options.num_iters)]
    times = [seconds for seconds, _ in runs]
    print(f"First token {statistics.median(times):.3f} s after exec ({min(times):.3f} to {max(times):.3f})")
    plan = run_for_json(options.program, "plan", options.model, *flags)
    results: Json = {"model": options.model, "first_token_seconds": times}
    results["run"] = report_memory("run", max(peak for _, peak in runs), plan, cached_tokens=0)

    with Server(options.program, options.model, flags) as server:
        server.time_streams(1, options.input_len, 1)
        server.time_streams(options.clients, CLIENT_INPUT_LEN, CLIENT_OUTPUT_LEN)
    tokens = options.input_len + options.clients * (CLIENT_INPUT_LEN + CLIENT_OUTPUT_LEN)
    results["serve"] = report_memory("serve", server.peak_bytes, plan, tokens)
    save(options.output_json, results)


if __name__ == "__main__":
    main()
