"""transformers on a checkpoint whose experts would not fit in memory as fp32. They stay as they are stored,
on torch's default device, and each is multiplied out when the model asks for it."""

import re

import oracle
import torch
from safetensors.torch import load_file

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight(_packed)?$")
GATE_UP, DOWN = ("gate_proj", "up_proj"), ("down_proj",)


def matrix(stored, module):
    """In fp32, from FP8 blocks, int4 groups or a wide type."""
    if f"{module}.weight_packed" in stored:
        pairs, scales = stored[f"{module}.weight_packed"].view(torch.uint8), stored[f"{module}.weight_scale"]
        assert scales.is_floating_point(), "MXFP4 experts are not read here"
        codes = torch.stack([pairs & 15, pairs >> 4], -1).view(*scales.shape, -1).float() - 8
        return (codes * scales[..., None]).flatten(1)
    weight, scales = stored[f"{module}.weight"].float(), stored.get(f"{module}.weight_scale_inv")
    return weight if scales is None else weight * oracle.spread(scales, weight.shape)


class Stack:
    """In the place of a tensor of all of a layer's experts."""

    def __init__(self, stored, module, parts):
        self.stored, self.module, self.parts, self.dtype = stored, module, parts, torch.float32
        self.gains = {}  # by expert, to plant a fault

    def __getitem__(self, expert):
        prefix = f"{self.module}.{int(expert)}"
        rows = torch.cat([matrix(self.stored, f"{prefix}.{part}") for part in self.parts])
        return (rows * self.gains.get(int(expert), 1)).to(self.dtype)


def load(config, folder):
    stored, device = {}, str(torch.get_default_device())
    for file in folder.glob("*.safetensors"):
        stored |= {n.removeprefix(oracle.LANGUAGE_MODEL): t for n, t in load_file(file, device).items()}
    weights, stacks = {}, {}
    for name, tensor in stored.items():
        layer, expert = re.search(r"layers\.(\d+)", name), EXPERT.match(name)
        if name in oracle.FOR_IMAGES or (layer and int(layer[1]) >= config["num_hidden_layers"]):
            continue
        if expert and expert[2] == "0":
            for fused, parts in ("gate_up_proj", GATE_UP), ("down_proj", DOWN):
                stacks[expert[1], fused] = Stack(stored, expert[1], parts)
        elif ".experts." not in name and not name.endswith("_scale_inv"):
            weights[name] = matrix(stored, name[:-7]) if name.endswith(".weight") else tensor.float()
    for (module, fused), stack in stacks.items():  # stand-ins that take no memory
        weights[f"{module}.{fused}"] = torch.zeros(1).expand(config["n_routed_experts"], *stack[0].shape)
    model = oracle.load(config, weights)
    for (module, fused), stack in stacks.items():
        delattr(model.get_submodule(module), fused)
        setattr(model.get_submodule(module), fused, stack)
    return model


def narrow(model):
    """The model in bf16, as transformers would load it."""
    for name, parameter in model.named_parameters():
        if not re.search(oracle.KEPT_IN_FP32, name):
            parameter.data = parameter.data.bfloat16()
    for module in model.modules():
        for stack in vars(module).values():
            if isinstance(stack, Stack):
                stack.dtype = torch.bfloat16
    return model
