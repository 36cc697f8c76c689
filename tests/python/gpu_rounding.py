"""DeepSeek-V4's reference with a GPU's roundings, measured against itself without them, as layerwise.py
measures Latens. It shows how much of a bound the formats alone take up, with no kernel involved.

    python tests/python/gpu_rounding.py build/oracle
"""

import json
import random
import re
import sys

import layerwise
import oracle_compressed
import torch
from deepseek_v4_reference import DeepseekV4, round_as_published
from oracle_cache import Oracle
from oracle_models import COMPRESSED
from tokenizers import Tokenizer
from traces import FEED_FORWARD

WRITTEN_IN_BF16 = r"\.wq_[ab]$|attn\.wkv$"  # other products are kept in fp32, or only feed a further one


def round_to_bf16(x):
    return x.bfloat16().float()


def round_activations_to_e4m3(x):
    groups = x.unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


class Rounded(DeepseekV4, torch.overrides.TorchFunctionMode):
    """Its products take bf16, or e4m3 where the weights are FP8 in blocks of 128. After a pass it serves as
    the trace of that pass."""

    sampled = ()

    def __init__(self, folder, fp8_activations):
        super().__init__(*oracle_compressed.read(folder), Tokenizer.from_file(str(folder / "tokenizer.json")))
        stored = json.loads((folder / "config.json").read_text())["quantization_config"]
        self.in_fp8 = {
            name
            for name in self.weights
            if fp8_activations and oracle_compressed.block_of(name, stored) == [128, 128]
        }
        self.tables, self.place = {}, None

    def table(self, key, records):
        return self.tables.get(key)

    def stored(self, kind, rows):
        return round_as_published(kind, rows, self.v41)

    def operand(self, name, x):
        x = round_to_bf16(x)
        return round_activations_to_e4m3(x) if f"{name}.weight" in self.in_fp8 else x

    def linear(self, name, x):
        y = super().linear(name, x)
        return round_to_bf16(y) if re.search(WRITTEN_IN_BF16, name) else y

    def block(self, layer, index, *args):
        self.place = layer, index
        output = self.tables["output", layer, index] = super().block(layer, index, *args)
        return output

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.topk:
            layer, index = self.place
            kind = "experts" if index == FEED_FORWARD else "selection"
            self.tables[kind, layer] = result.indices.where(result.values > -torch.inf, -1)
        return result


@torch.no_grad()
def worst_measures(folder, seed, fp8_activations=True, length=400):
    """Over one prompt, about as long as all that test_layerwise.py asks of a server."""
    tokens = random.Random(seed).choices(range(5, 512), k=length)
    with Rounded(folder, fp8_activations) as rounded:
        rounded(torch.tensor([tokens]))
    reply = layerwise.Reply(tokens, [], [])
    replay = layerwise.reference_of(folder).replay(rounded, range(length), reply, "auto")
    worst = {}
    for (measure, _), values in replay.measures.items():
        worst[measure] = max(worst.get(measure, 0), values.max().item())
    return worst


if __name__ == "__main__":
    for name, fp8 in ((name, fp8) for name in COMPRESSED for fp8 in (True, False)):
        runs = [worst_measures(Oracle(sys.argv[1]) / name, seed, fp8) for seed in range(12)]
        for measure in "error", "position regret":
            values = [run[measure] for run in runs]
            print(f"{name}, FP8 activations {fp8}: {measure} {min(values):.2f} to {max(values):.2f}")
