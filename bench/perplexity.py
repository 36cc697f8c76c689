"""What each --quantization adds to perplexity, beside what llama.cpp's formats add on the same tokens.

python bench/perplexity.py build/latens HuggingFaceTB/SmolLM2-135M-Instruct book.txt \\
    --llama-cpp llama.cpp/build/bin --gguf model-bf16.gguf

The method is llama-perplexity's: the text is cut into windows, and the second half of each is scored. The
model's tokenizer must add no token at the start.
"""

import json
import math
import re
import statistics
import subprocess
import tempfile
from argparse import Namespace
from pathlib import Path

from harness import Json, Server, count, make_parser, save

WINDOW = 512
PEER_FORMATS = ["Q8_0", "Q4_0"]


def post(server: Server, path: str, body: Json) -> Json:
    with server.request(path, body) as reply:
        content = reply.read()
    if reply.status != 200:
        raise SystemExit(f"{path} failed: {content[:400].decode(errors='replace')}")
    answer: Json = json.loads(content)
    return answer


def own_losses(server: Server, text: str, windows: int) -> list[float]:
    """Nats per token, for each window."""
    tokens = post(server, "/tokenize", {"prompt": text})["tokens"]
    if len(tokens) < windows * WINDOW:
        raise SystemExit(f"the text has {len(tokens) // WINDOW} windows of {WINDOW} tokens; lower --windows")
    losses = []
    for first in range(0, windows * WINDOW, WINDOW):
        body = {"prompt": tokens[first : first + WINDOW], "max_tokens": 0, "echo": True, "logprobs": 0}
        scores = post(server, "/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
        losses.append(-statistics.fmean(scores[WINDOW // 2 + 1 :]))
    return losses


def run_peer(folder: Path, program: str, *arguments: object) -> str:
    command = [str(folder / program), *map(str, arguments)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise SystemExit(f"cannot run {command[0]}: {error.strerror}; check --llama-cpp") from None
    if result.returncode:
        raise SystemExit(f"{program} failed:\n{result.stderr[-800:]}")
    return result.stdout


def peer_losses(options: Namespace, gguf: Path) -> list[float]:
    """llama-perplexity prints the perplexity of all windows so far after each."""
    flags = ["-m", gguf, "-f", options.text, "-c", WINDOW, "-b", WINDOW, "--chunks", options.windows]
    printed = re.findall(r"\[(\d+)\]([\d.]+),", run_peer(options.llama_cpp, "llama-perplexity", *flags))
    if len(printed) != options.windows:
        raise SystemExit(f"llama-perplexity scored {len(printed)} of {options.windows} windows")
    totals = [0.0, *(int(windows) * math.log(float(value)) for windows, value in printed)]
    return [after - before for before, after in zip(totals, totals[1:], strict=False)]


def report(name: str, losses: list[float], unquantized: list[float]) -> Json:
    """The error is that of the mean difference between the same windows."""
    differences = [a - b for a, b in zip(losses, unquantized, strict=True)]
    perplexity, added = math.exp(statistics.fmean(losses)), math.expm1(statistics.fmean(differences))
    error = (1 + added) * statistics.stdev(differences) / math.sqrt(len(losses)) if losses[1:] else 0
    print(f"{name:20}{perplexity:10.4f}{added:+10.2%} ± {error:.2%}", flush=True)
    return {"perplexity": perplexity, "added": added, "standard_error": error}


def measure_peer(options: Namespace) -> Json:
    unquantized = peer_losses(options, options.gguf)
    results = {"none": report("llama.cpp", unquantized, unquantized)}
    for name in PEER_FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            converted = Path(folder) / "model.gguf"
            run_peer(options.llama_cpp, "llama-quantize", options.gguf, converted, name)
            results[name] = report(f"llama.cpp {name}", peer_losses(options, converted), unquantized)
    return results


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", help="a Hugging Face folder or repository name")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=count, default=16, help=f"of {WINDOW} tokens, from the start")
    parser.add_argument("--formats", nargs="+", default=["int8", "int4"], help="values of --quantization")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="where its programs are")
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="the same model in 16 bits, for llama.cpp")
    options, flags = parser.parse_known_args()
    if bool(options.llama_cpp) != bool(options.gguf):
        parser.error("--llama-cpp and --gguf go together")
    try:
        text = options.text.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")

    print(f"{'':20}{'Perplexity':>10}{'Added':>10}")
    losses: dict[str, list[float]] = {}
    results: Json = {"model": options.model, "windows": options.windows, "flags": flags, "latens": {}}
    for name in ["none", *options.formats]:
        with Server(options.program, options.model, [f"--quantization={name}", *flags]) as server:
            losses[name] = own_losses(server, text, options.windows)
        results["latens"][name] = report(f"Latens {name}", losses[name], losses["none"])
    if options.llama_cpp:
        results["llama.cpp"] = measure_peer(options)
    save(options.output_json, results)


if __name__ == "__main__":
    main()
