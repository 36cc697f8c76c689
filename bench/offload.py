"""A model with all routed experts in host memory, over HTTP, beside the rates of the bus and of that memory.

python bench/offload.py build/latens CONFIG_JSON --layers 24

The config is a published one, and the weights are dummies. Each figure is the best of its rounds.
"""

import json
import random
import tempfile
from pathlib import Path

from harness import Json, Server, count, make_parser, run_for_json, save
from model_shapes import config_of

APPENDED, DECODED = 640, 33
SMALL_MODEL = config_of("v2-lite", dict(num_hidden_layers=1, intermediate_size=64, vocab_size=256))


def write_model(folder: Path, config: Json) -> str:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def cut(config: Json, layers: int) -> Json:
    """Lists with an entry for each layer are cut too."""
    lists = {key: value for key, value in config.items() if isinstance(value, list)}
    by_layer = {
        key: value[:layers] for key, value in lists.items() if len(value) >= config["num_hidden_layers"]
    }
    return config | by_layer | {"num_hidden_layers": layers, "num_nextn_predict_layers": 0}


def device_rates(program: Path, small_model: str, flags: list[str]) -> Json:
    """`latens bench latency` measures a device before it runs a model there."""
    fixed = (
        "--load-format=dummy --kv-cache-memory-bytes=64M --max-model-len=256 --batch-size=1 --output-len=1"
    )
    fixed += " --num-iters=1 --num-iters-warmup=0 --depth=128 --restore --kv-offloading-size=0.1"
    return run_for_json(program, "bench", "latency", f"--model={small_model}", *fixed.split(), *flags)


class Conversation:
    def __init__(self, server: Server, vocabulary: int) -> None:
        self.server, self.vocabulary = server, vocabulary
        self.tokens: list[int] = []

    def seconds_to_add(self, tokens: int) -> float:
        self.tokens += random.choices(range(self.vocabulary), k=tokens)
        return self.server.time_streams(1, 0, 1, prompt=self.tokens, cache_salt="offload")


def step_seconds(server: Server) -> float:
    return (server.time_streams(1, 1, DECODED) - server.time_streams(1, 1, 1)) / (DECODED - 1)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--layers", type=count, default=24)
    parser.add_argument("--input-len", type=count, default=8192)
    parser.add_argument("--num-iters", type=count, default=2, help="rounds")
    options, flags = parser.parse_known_args()
    program, rounds = options.program, range(options.num_iters)
    config = cut(json.loads(options.config.read_text()), options.layers)
    serving = ["--load-format=dummy", "--cpu-offload-gb=10000", "--max-num-seqs=8", *flags]
    serving += [
        f"--max-num-batched-tokens={options.input_len}",
        f"--max-model-len={options.input_len + 2 * APPENDED}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder) / "model", config)
        small_model = write_model(Path(folder) / "small", SMALL_MODEL)
        offloaded = run_for_json(program, "plan", model, *serving)["offloaded_bytes"]
        bus = device_rates(program, small_model, flags)
        with Server(program, model, serving) as server:
            talks = [Conversation(server, config["vocab_size"]) for _ in rounds]
            prompt = min(talk.seconds_to_add(options.input_len) for talk in talks)
            append = min(talk.seconds_to_add(APPENDED) for talk in talks)
            server.time_streams(1, 1, 2)  # captures the graph
            step = min(step_seconds(server) for _ in rounds)
            host = device_rates(program, small_model, [*flags, "--device=cpu"])
    step_bytes = offloaded * config["num_experts_per_tok"] / config["n_routed_experts"]
    rows = [
        ("prompt", options.input_len / prompt, offloaded / prompt, bus["upload_rate"], "a pinned copy"),
        ("append", APPENDED / append, offloaded / append, bus["upload_rate"], "a pinned copy"),
        ("decode", 1 / step, step_bytes / step, host["read_bandwidth"], "the host's reading"),
    ]
    print(f"{offloaded / 2**30:.1f} GiB of experts beside {bus['device']}, on {host['device']}")
    results: Json = {"device": bus["device"], "host": host["device"], "offloaded_bytes": offloaded}
    for name, speed, rate, limit, limit_name in rows:
        print(f"{name}{speed:10.1f} tokens/s, {rate / limit:4.0%} of {limit / 1e9:.1f} GB/s, {limit_name}")
        results[name] = {"tokens_per_second": speed, "bytes_per_second": rate, "limit": limit}
    save(options.output_json, results)


if __name__ == "__main__":
    main()
