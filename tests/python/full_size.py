"""Checks a full-size checkpoint, such as bench/random_checkpoint.py writes, against transformers in fp32.

    full_size.py PROGRAM MODEL [OPTION...] [FLAG OF THE SERVER...]

First it compares a traced run block by block (layerwise.py). That must pass, and must fail once the
reference has a wrong scale on one expert. Then it scores a random prompt end to end, and reports the mean
distance in log-probability beside that of transformers in bf16. The reference runs on a GPU if there is one.
"""

import argparse
import random
import statistics
import sys
import tempfile
from pathlib import Path

import layerwise
import oracle_large
import torch
from bounds import WIDE_CPU, derive
from serving import Server
from traces import Trace


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("program", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--error", type=float, default=0.03, help="its bound, from which the others follow")
    parser.add_argument("--wrong-scale", type=float, default=1.2)
    parser.add_argument("--end-to-end", action="store_true", help="skip the comparison of blocks")
    parser.add_argument("--kv-cache-dtype", default="auto")
    return parser.parse_known_args()


def compare_blocks(reference, trace, replies, options):
    bounds = derive(options.error, "cuda")
    worst = reference.compare(trace, replies, options.kv_cache_dtype, bounds)
    for name, (value, place) in worst.items():
        print(f"{name:16} {value:8.2g} of at most {bounds[name]:<8.2g} {place}")

    layer = reference.config["first_k_dense_replace"]  # the last layer would skip most tokens
    experts = reference.model.model.layers[layer].mlp.experts
    victim = statistics.mode(int(e) for step in trace.steps for e in step["experts", layer].flat if e >= 0)
    experts.down_proj.gains[victim] = options.wrong_scale
    planted = reference.compare(trace, replies[:1], options.kv_cache_dtype, bounds)
    experts.down_proj.gains.clear()
    caught = layerwise.failures(planted, bounds)
    print(f"expert {victim} of layer {layer} times {options.wrong_scale}:", "; ".join(caught) or "missed")
    return bool(caught) and not layerwise.failures(worst, bounds)


@torch.no_grad()
def score(model, prompt):
    tokens = torch.tensor(prompt)
    logits = model(tokens[None], use_cache=False).logits[0, :-1].float()
    return -torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")


def main():
    options, flags = parse()
    flags += ["--kv-cache-dtype", options.kv_cache_dtype, "--skip-tokenizer-init"]
    flags += ["--max-model-len", options.prompt_tokens + 64, "--kv-cache-memory-bytes", "512M"]
    flags += ["--max-num-batched-tokens", 2048, "--max-num-seqs", 8]
    vocab = layerwise.config_of(options.model)["vocab_size"]
    prompt = random.Random(1).choices(range(5, vocab), k=options.prompt_tokens)
    with tempfile.TemporaryDirectory() as folder:
        flags += [] if options.end_to_end else ["--trace-dir", folder]
        with Server(options.program.parent, options.model, *flags, env=WIDE_CPU) as server:
            replies = [] if options.end_to_end else layerwise.converse(server, vocab, options.prompt_tokens)
            (choice,) = server.complete(prompt, max_tokens=0, echo=True, logprobs=0)["choices"]
        trace = Trace(Path(folder))
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
    reference = layerwise.Reference(options.model, load=oracle_large.load)
    passed = options.end_to_end or compare_blocks(reference, trace, replies, options)
    expected = score(reference.model, prompt)
    own = torch.tensor(choice["logprobs"]["token_logprobs"][1:])
    control = score(oracle_large.narrow(reference.model), prompt)
    distances = [(scores - expected).abs().mean().item() for scores in (own, control)]
    print("mean distance from fp32: Latens {:.3g}, transformers in bf16 {:.3g}".format(*distances))
    return not passed


if __name__ == "__main__":
    sys.exit(main())
