"""Writes the checkpoints of format_models.py. Each packer gives a matrix's tensors and the values that they
stand for, both from the format's own library. Only DeepSeek's formats and W4AFP8 have none."""

import importlib
import json
import random
import re
import shutil
import sys
import types
from functools import cache
from pathlib import Path
from unittest import mock

import oracle
import torch
from format_models import FORMATS, LEFT_WIDE
from oracle_models import VOCAB
from safetensors.torch import load_file, save_file

LIBRARIES = Path(sys.prefix, "formats")  # from tests/requirements-formats.txt
PACKED = r"layers\.\d+\.(self_attn|mlp)\..*_proj(_with_mqa)?\.weight$"


@cache
def library(name, absent=()):
    """A library's module, without its packages' own code or the `absent` modules, which need more."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:count]), types.ModuleType(".".join(parts[:count])))
        package.__path__ = [str(LIBRARIES.joinpath(*parts[:count]))]
    sys.modules.update({other: mock.MagicMock() for other in absent})
    try:
        return importlib.import_module(name)
    finally:
        for other in absent:
            del sys.modules[other]


def in_groups(matrix, size):
    return matrix.float().unflatten(1, (-1, size if size > 0 else matrix.shape[1]))


def compressed_tensors(matrix, group):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = QuantizationScheme.model_validate(group)
    arguments, compressor = scheme.weights, BaseCompressor.get_value_from_registry(group["format"])
    if arguments.strategy == "block":
        high = torch.nn.functional.max_pool2d(matrix.abs()[None], arguments.block_structure, ceil_mode=True)[
            0
        ]
        low = -high
    elif arguments.strategy == "tensor":
        low, high = matrix.min()[None], matrix.max()[None]
    else:
        low, high = matrix.unflatten(1, (-1, arguments.group_size or matrix.shape[1])).aminmax(dim=-1)
    whole = generate_gparam(low.min(), high.max()) if "nvfp4" in group["format"] else None
    scale, zero_point = calculate_qparams(low, high, arguments, whole)
    tensors = {"weight": matrix, "weight_scale": scale}
    tensors |= {} if arguments.symmetric else {"weight_zero_point": zero_point}
    tensors |= {} if whole is None else {"weight_global_scale": whole, "input_global_scale": whole * 2}
    tensors = compressor.compress(tensors, scheme)
    scale = tensors["weight_scale"]
    if whole is not None:  # its decompressor rounds to bf16
        codes = unpack_fp4_from_uint8(tensors["weight_packed"], *matrix.shape, dtype=torch.float32)
        return tensors, dequantize(
            codes, scale.float(), args=arguments, global_scale=whole, dtype=torch.float32
        )
    wide = tensors | {"weight_scale": scale.float() if scale.is_floating_point() else scale}
    inputs = {"input_scale": torch.ones(1)} if scheme.input_activations else {}
    return tensors | inputs, compressor.decompress(wide, scheme)["weight"]


def modelopt_module(name):
    helpers = "modelopt.torch.quantization.utils"
    absent = ("modelopt.torch.quantization.config", "modelopt.torch.utils", "modelopt.torch.utils.network")
    functions = vars(library(f"{helpers}.core_utils", absent))
    vars(sys.modules[helpers]).update({key: value for key, value in functions.items() if key[0] != "_"})
    library("modelopt.torch.quantization.backends.utils")
    return library(f"modelopt.torch.quantization.qtensor.{name}")


def modelopt(matrix, algorithm):
    more, blocks = {"input_scale": torch.tensor(0.01)}, None
    if "NVFP4" in algorithm:
        packed, scale, whole = modelopt_module("nvfp4_tensor").NVFP4QTensor.quantize(matrix.float(), 16)
        values = packed.dequantize(scale=scale, double_scale=whole, block_sizes={-1: 16})
        more["weight_scale_2"] = whole
    elif algorithm == "MXFP8":
        packed, scale = modelopt_module("mxfp8_tensor").MXFP8QTensor.quantize(matrix.float())
        values = packed.dequantize(scale=scale)
    else:
        blocks = {-2: 128, -1: 128} if algorithm == "FP8_PB_WO" else None
        axis = 0 if "CHANNEL" in algorithm else None
        packed, scale = modelopt_module("fp8_tensor").FP8QTensor.quantize(matrix.float(), None, axis, blocks)
        values = packed.dequantize(scale=scale, block_sizes=blocks)
        scale = scale[:, None, :, None] if blocks else scale.squeeze()  # as ModelOpt exports them
    return {"weight": packed._quantized_data.contiguous(), "weight_scale": scale.contiguous()} | more, values


def scales_and_zeros(matrix, bits, size, symmetric):
    """The caller's part in AWQ and GPTQ. No zero point is 0, which AutoGPTQ cannot pack."""
    low, high = in_groups(matrix, size).aminmax(dim=-1)
    if symmetric:
        scales = (torch.maximum(-low, high) / (2 ** (bits - 1) - 1)).half()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    low, high = low.clamp(max=0), high.clamp(min=0)
    scales = ((high - low) / (2**bits - 3)).half()
    return scales, (-low / scales).round().half() + 1


def as_linear(matrix):
    return types.SimpleNamespace(
        weight=matrix, bias=None, in_features=matrix.shape[1], out_features=len(matrix)
    )


def awq(matrix, size):
    library("awq.utils.utils", ("accelerate",))
    gemm = library("awq.modules.linear.gemm")
    scales, zeros = (x.T.contiguous() for x in scales_and_zeros(matrix, 4, size, False))
    layer = gemm.WQLinear_GEMM.from_linear(as_linear(matrix), 4, size, scales=scales, zeros=zeros)
    return layer.state_dict(), gemm.dequantize_gemm(
        layer.qweight, layer.qzeros, layer.scales.float(), 4, size
    ).T


def gptq(matrix, bits, size, symmetric):
    rows, columns = matrix.shape
    layer = library("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear(
        bits, size, columns, rows, True
    )
    layer.pack(as_linear(matrix), *scales_and_zeros(matrix, bits, size, symmetric), None)
    return layer.state_dict(), layer.float()(torch.eye(columns)).T


def quark(matrix):
    library("quark.common.data_type")
    library("quark.torch.quantization.config.type")
    packer = library("quark.torch.utils.pack", ("quark.torch.quantization.utils",)).Pack_fp4(
        "per_group", "fp4"
    )
    groups = in_groups(matrix, 32)
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = packer.pack(
        (groups / exponents.exp2()).flatten(1) * 1.1, reorder=False
    )  # which rounds towards zero
    values = in_groups(packer.unpack(codes, reorder=False), 32) * exponents.exp2()
    return {"weight": codes, "weight_scale": (exponents[..., 0] + 127).to(torch.uint8)}, values.flatten(1)


def deepseek_fp4(matrix):
    tensors, values = quark(matrix)
    return {
        "weight": tensors["weight"].view(torch.int8),
        "scale": tensors["weight_scale"].view(torch.float8_e8m0fnu),
    }, values


def fp8_blocks(matrix, size, name):
    scales = torch.nn.functional.max_pool2d(matrix.float().abs()[None], size, ceil_mode=True)[0] / 448
    scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu) if name == "scale" else scales
    spread = torch.kron(scales.float(), torch.ones(size, size))[: len(matrix), : matrix.shape[1]]
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, name: scales}, codes.float() * spread


def w4afp8(matrix):
    groups = in_groups(matrix, 128)
    scales = groups.abs().amax(-1, keepdim=True) / 7.5
    codes = (groups / scales).round().clamp(-8, 7)
    low, high = codes.flatten(1).to(torch.int8).unflatten(1, (-1, 2)).unbind(-1)
    tensors = {
        "weight": low & 15 | high << 4,
        "weight_scale_inv": scales[..., 0],
        "input_scale": torch.ones(1),
    }
    return tensors, (codes * scales).flatten(1)


def pack(spec, weights):
    """Returns the tensors to store, and leaves their values in `weights`."""
    stored = dict(weights)
    for name in [n for n in weights if re.search(PACKED, n) and not n.startswith(LEFT_WIDE)]:
        packer, *arguments = (".experts." in name and spec["experts"]) or spec["layers"][
            int(name.split(".")[2])
        ]
        tensors, weights[name] = globals()[packer](stored.pop(name), *arguments)
        stored |= {name.removesuffix("weight") + part: t.contiguous().clone() for part, t in tensors.items()}
    return stored


@torch.no_grad()
def write(out, _target=None):
    spec, rng = FORMATS[out.name], random.Random(0)
    oracle.quieten()
    oracle.write_checkpoint(spec, out)
    weights = load_file(out / "model.safetensors")
    save_file(pack(spec, weights), out / "packed.safetensors")
    weights = {name: tensor.float().contiguous().clone() for name, tensor in weights.items()}
    (out / "packed.safetensors").replace(out / "model.safetensors")
    (out / "dequantised").mkdir(exist_ok=True)
    shutil.copy(out / "config.json", out / "dequantised")
    rounded = {
        name: t.bfloat16() for name, t in weights.items() if "kv_b_proj" in name
    }  # as Latens widens it
    save_file(weights | rounded, out / "dequantised" / "model.safetensors")
    if spec["own_file"]:
        (out / "hf_quant_config.json").write_text(json.dumps(spec["settings"]))
    else:
        config = json.loads((out / "config.json").read_text())
        (out / "config.json").write_text(json.dumps(config | {"quantization_config": spec["settings"]}))
    if spec["mtp"]:
        oracle.load_mtp(spec, weights)  # which takes its layer out
    model = oracle.load(spec["config"], weights)

    def draw(count):
        return oracle.draw_case(model, lambda: {"prompt": [rng.randrange(5, VOCAB) for _ in range(count)]})

    (out / "expected.json").write_text(json.dumps({f"len{count}": draw(count) for count in (7, 70)}))
