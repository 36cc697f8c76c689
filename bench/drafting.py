"""Drafting with an MTP layer over HTTP, on dummy weights with a synthetic acceptance length.

    python bench/drafting.py build/latens v32-rank

fixed: every step drafts the most. It gives the speed, the device's idle share and the longest wait for a
graph's capture, and then the speed of the same batch beside one more request, whose tokens are masked.
adaptive: the engine's own choice, beside the best fixed number of draft tokens and no drafter at all. A fixed
number's steps take as long whatever is accepted, so they are timed once. Both are timed while the whole batch
decodes: chance lets some replies end early, and the last ones would be a smaller batch.
"""

import json
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from harness import ANY_VOCABULARY, Json, Server, completion_request, count, make_parser, save
from model_shapes import SHAPES, config_of

INPUT_LEN = 4
TIMED_STEPS = 20  # of a fixed number of draft tokens, at the least
SPARE_STEPS = 200  # that a reply could go on for, since the script learns of a step only later
RUNNING, STEPS, TOKENS = "vllm:num_requests_running", "latens:steps_total", "vllm:generation_tokens_total"


class Rates(NamedTuple):
    tokens_per_second: float
    step_seconds: float  # on the device
    idle_share: float


class Bench(NamedTuple):
    program: Path
    folder: str
    flags: list[str]
    most: int  # draft tokens

    def serve(self, acceptance: float, fixed: int | None) -> Server:
        """With `fixed` 0 there is no drafter."""
        config: Json = {"method": "mtp", "num_speculative_tokens": fixed or self.most}
        config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": acceptance}
        if fixed:
            config["num_speculative_tokens_per_batch_size"] = [[1, 1, fixed]]
        drafting = [] if fixed == 0 else ["--speculative-config", json.dumps(config)]
        return Server(self.program, self.folder, [*self.flags, *drafting])


def measure(server: Server, batch: int, output_len: int) -> Rates:
    time.sleep(0.05)  # for the step that was in flight behind the last reply
    before = server.metrics()
    seconds = server.time_streams(batch, INPUT_LEN, output_len)
    after = server.metrics()
    steps, busy = (after[name] - before[name] for name in (STEPS, "latens:step_seconds_total"))
    return Rates(batch * output_len / seconds, busy / steps, 1 - busy / seconds)


def beside_a_masked_request(server: Server, batch: int, output_len: int) -> Rates:
    body = {"prompt": [1], "max_tokens": 8 * output_len, "ignore_eos": True, "stream": True}
    with server.request("/v1/completions", body | {"allowed_token_ids": list(ANY_VOCABULARY)}) as reply:
        reply.readline()
        measure(server, batch, 16)
        return measure(server, batch, output_len)


def run_fixed(bench: Bench, batches: list[int], steps: int) -> Json:
    results: Json = {}
    acceptance = min(3, bench.most + 1)
    print(f"{bench.most} draft tokens, at an acceptance length of {acceptance}")
    with bench.serve(acceptance, bench.most) as server:
        for batch in batches:
            measure(server, batch, 4 * acceptance)
            for name, run in (f"batch {batch}", measure), ("  and a masked one", beside_a_masked_request):
                rates = run(server, batch, steps * acceptance)
                print(f"{name:20}{rates.tokens_per_second:9.1f} tokens/s,", end=" ")
                print(f"{1e3 * rates.step_seconds:.3f} ms a step, {rates.idle_share:.1%} idle", flush=True)
                results.setdefault(str(batch), []).append(rates._asdict())
        metrics = server.metrics()
    captures, longest = (
        metrics[f"latens:{name}"] for name in ("graph_captures_total", "longest_graph_capture_seconds")
    )
    print(f"The longest wait for one of {captures:.0f} captures was {1e3 * longest:.1f} ms")
    return results | {"longest_capture_seconds": longest}


def wait_for(server: Server, done: Callable[[dict[str, float]], bool]) -> dict[str, float]:
    """The first metrics that satisfy `done`, and under "seconds" when they came."""
    deadline = time.perf_counter() + 600
    while not done(metrics := server.metrics()):
        if time.perf_counter() > deadline:
            raise SystemExit("the requests did not keep running; is there room for the whole batch?")
        time.sleep(0.0005)
    return metrics | {"seconds": time.perf_counter()}


def time_decodes(server: Server, batch: int, most: int, warm_up: int, steps: int) -> tuple[float, float]:
    """Tokens a second and seconds a step, over `steps` steps that follow the warm-up."""
    request_len = (most + 1) * (warm_up + steps + SPARE_STEPS)
    with ExitStack() as connections:
        for _ in range(batch):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.sendall(completion_request(INPUT_LEN, request_len))
        start = wait_for(server, lambda now: now[RUNNING] == batch)
        first = wait_for(server, lambda now: now[STEPS] >= start[STEPS] + warm_up)
        last = wait_for(server, lambda now: now[STEPS] >= first[STEPS] + steps)
    wait_for(server, lambda now: now[RUNNING] == 0)
    tokens, seconds, taken = (last[name] - first[name] for name in (TOKENS, "seconds", STEPS))
    return tokens / seconds, seconds / taken


def time_fixed_steps(bench: Bench, batches: list[int], drafts: int) -> dict[int, float]:
    """Seconds of a step at each batch size."""
    seconds = {}
    with bench.serve(1, drafts) as server:
        for batch in batches:
            _, seconds[batch] = time_decodes(server, batch, drafts, 4, max(TIMED_STEPS, 64 // batch))
            print(f"{drafts} draft tokens, batch {batch}: {1e3 * seconds[batch]:.3f} ms a step", flush=True)
    return seconds


def run_adaptive(bench: Bench, batches: list[int], lengths: list[float], steps: int) -> list[Json]:
    fixed = [time_fixed_steps(bench, batches, drafts) for drafts in range(bench.most + 1)]
    results = []
    for length in lengths:
        with bench.serve(length, None) as server:
            for batch in batches:
                rate, _ = time_decodes(server, batch, bench.most, steps // 2, steps)
                rates = [batch * min(length, k + 1) / seconds[batch] for k, seconds in enumerate(fixed)]
                print(f"acceptance {length}, batch {batch}: {rate:.1f} tokens/s,", end=" ")
                print(f"{rate / max(rates):.1%} of a fixed {rates.index(max(rates))}", flush=True)
                results.append({"acceptance": length, "batch": batch, "adaptive": rate, "fixed": rates})
    return results


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("shape", help=f"{', '.join(SHAPES)}, or a folder with a config that has an MTP layer")
    parser.add_argument("--only", choices=["fixed", "adaptive"])
    parser.add_argument("--num-speculative-tokens", type=count, default=3)
    parser.add_argument("--batch-sizes", nargs="+", type=count, default=[1, 32, 256])
    parser.add_argument("--acceptance-lengths", nargs="+", type=float, default=[1, 2, 3.5])
    parser.add_argument("--steps", type=count, default=256, help="about how many steps to time")
    options, flags = parser.parse_known_args()

    results: Json = {"shape": options.shape}
    with tempfile.TemporaryDirectory() as temporary:
        folder, own_flags = options.shape, ["--load-format=dummy"]
        if options.shape in SHAPES:
            folder, own_flags = temporary, [*own_flags, *SHAPES[options.shape].flags]
            save(Path(folder) / "config.json", config_of(options.shape, {"num_nextn_predict_layers": 1}))
        bench = Bench(options.program, folder, own_flags + flags, options.num_speculative_tokens)
        if options.only != "adaptive":
            results["fixed"] = run_fixed(bench, options.batch_sizes, options.steps)
        if options.only != "fixed":
            results["adaptive"] = run_adaptive(
                bench, options.batch_sizes, options.acceptance_lengths, options.steps
            )
    save(options.output_json, results)


if __name__ == "__main__":
    main()
