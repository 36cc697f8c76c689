"""Tensors as the arguments of latens/attention.h.

This is the path of every eager call, so each check is one comparison until it fails.
"""

import weakref
from collections.abc import Callable
from ctypes import byref, c_size_t, sizeof
from typing import Any

import torch
from torch import Tensor

from latens import _structs
from latens._native import ArgumentError, call, create, library, refuse

DTYPES = {torch.float32: 1, torch.bfloat16: 2}  # latens_dtype
FP8, FP8_DS_MLA = 3, 4  # latens_row_format, which starts as DTYPES does
DS_MLA_ROW_BYTES = 656

CACHE_SIZE, BATCH_SIZE = sizeof(_structs.KvCache), sizeof(_structs.Batch)
UPDATE_SIZE, ATTEND_SIZE = sizeof(_structs.CacheUpdateArgs), sizeof(_structs.AttendArgs)

_empty_on_current_gpu: Callable[..., Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cuda"]


def shape_of(name: str, tensor: Tensor | None, *sizes: str) -> torch.Size:
    """The shape of a tensor that must have these dimensions."""
    if not isinstance(tensor, Tensor):
        raise refuse(name, f"must be a tensor, not {type(tensor).__name__}")
    shape = tensor.shape
    if len(shape) != len(sizes):
        raise refuse(name, f"must have shape [{', '.join(sizes)}], not {list(shape)}")
    return shape


def dtype_code(name: str, dtype: torch.dtype) -> int:
    if dtype not in DTYPES:
        raise refuse(name, f"must have dtype torch.bfloat16 or torch.float32, not {dtype}")
    return DTYPES[dtype]


def _mismatch(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> ArgumentError:
    if not isinstance(tensor, Tensor):
        return refuse(name, f"must be a tensor, not {type(tensor).__name__}")
    if tensor.device != device:
        return refuse(name, f"must be on device {device}, not {tensor.device}")
    if tensor.dtype != dtype:
        return refuse(name, f"must have dtype {dtype}, not {tensor.dtype}")
    return refuse(name, f"must have shape {list(shape)}, not {list(tensor.shape)}")


def row_stride(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> int:
    """Checks a tensor whose rows are contiguous and may lie apart. 0 means that they lie back to back."""
    if not (
        isinstance(tensor, Tensor)
        and tensor.dtype is dtype
        and tensor.shape == shape
        and tensor.device == device
    ):
        raise _mismatch(name, tensor, shape, dtype, device)
    if tensor.is_contiguous():
        return 0
    if not tensor[0].is_contiguous() or tensor.stride(0) < tensor[0].numel():
        raise refuse(
            name, f"must have contiguous rows that do not overlap, not strides {list(tensor.stride())}"
        )
    return tensor.stride(0)


def address(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> int | None:
    """Checks a tensor that must be contiguous, if it is given."""
    if tensor is None:
        return None
    if row_stride(name, tensor, shape, dtype, device):
        raise refuse(name, f"must be contiguous, not of strides {list(tensor.stride())}")
    return tensor.data_ptr()


def describe_batch(
    lengths: Tensor,
    tables: Tensor,
    names: tuple[str, str],
    sequences: int,
    device: torch.device,
    causal: bool,
) -> _structs.Batch:
    """One in which every sequence has as many queries."""
    width = shape_of(names[1], tables, "sequences", "pages")[1]
    stride = row_stride(names[1], tables, (sequences, width), torch.int32, device)
    start = address(names[0], lengths, (sequences,), torch.int32, device)
    return _structs.Batch(BATCH_SIZE, sequences, 0, None, start, tables.data_ptr(), width, not causal, stride)


class Device:
    """A latens_device, and the workspace of the stream that used it last."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.index = device.index if device.type == "cuda" else None
        if self.index is None:
            self.handle = create(library.latens_device_create_cpu, torch.get_num_threads())
        else:
            self.handle = create(library.latens_device_create_cuda, self.index)
        weakref.finalize(self, library.latens_device_destroy, self.handle).atexit = False
        self.kept: tuple[int, Tensor, int, int] | None = None  # stream, memory, its address and size

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """On the current GPU this allocates as compiled code does, without the dispatcher."""
        if self.index is not None and self.index == torch._C._cuda_getDevice():
            return _empty_on_current_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def cache_update(self, args: _structs.CacheUpdateArgs) -> None:
        self._run(library.latens_cache_update, args, library.latens_cache_update_check)

    def attend(self, args: _structs.AttendArgs) -> None:
        self._run(library.latens_attend, args, library.latens_attend_check, None)

    def _run(self, operation: Any, args: Any, check: Any, *unwanted: None) -> None:
        """Tries the kept workspace first, and only after a failure asks why. A graph that is being captured,
        which the default stream never is, gets a workspace from its own pool."""
        args.stream = stream = 0 if self.index is None else torch._C._cuda_getCurrentRawStream(self.index)
        capturing = stream and torch._C._cuda_isCurrentStreamCapturing()
        kept = self.kept
        if kept and kept[0] == stream and not capturing:
            _, _, args.workspace, args.workspace_bytes = kept
            if not operation(self.handle, byref(args), None):
                return
        size = c_size_t()
        call(check, self.handle, byref(args), byref(size), *unwanted)
        workspace = torch.empty(size.value, dtype=torch.uint8, device=self.device)
        args.workspace, args.workspace_bytes = workspace.data_ptr(), size.value
        if not capturing:
            self.kept = stream, workspace, workspace.data_ptr(), size.value
        call(operation, self.handle, byref(args))


_devices: dict[torch.device, Device] = {}


def device_of(name: str, device: torch.device) -> Device:
    if device not in _devices:
        if device.type not in ("cuda", "cpu"):
            raise refuse(name, f"must be on the CPU or a CUDA device, not {device}")
        _devices.setdefault(device, Device(device))
    return _devices[device]
