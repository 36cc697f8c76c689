"""FlashMLA's functions, with its signatures and conventions: `from latens import flash_mla`.

They also take any number of heads, any top-k, any page size that is a power of two, float32, and CPU tensors.
A query that sees nothing gives an output of zero and an LSE of +infinity.
"""

from ctypes import addressof
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latens import _structs, _tensors
from latens._native import refuse
from latens._tensors import address, dtype_code, row_stride, shape_of

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_BYTE_DTYPES = torch.uint8, torch.int8, torch.float8_e4m3fn
_SHARPNESS = 2.0**16


# q, the cache, the block table, its lengths, the indices, their lengths, and the sink.
_Tensors = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class _Names(NamedTuple):
    """For errors."""

    cache: str = "k_cache"
    value_dim: str = "head_dim_v"
    indices: str = "indices"
    counts: str = "topk_length"


_DECODE_NAMES, _PREFILL_NAMES = _Names(), _Names("kv", "d_v")
_EXTRA_NAMES = _Names("extra_k_cache", indices="extra_indices_in_kvcache", counts="extra_topk_length")


class _Call:
    """A checked call. It runs on any tensors of the same shapes, strides, dtypes and device."""

    def __init__(
        self, tensors: _Tensors, names: _Names, value_dim: int, scale: float | None, causal: bool, fp8: bool
    ) -> None:
        q, cache, table, lengths, indices, counts, sink = tensors
        batch, queries, heads, key_dim = shape_of("q", q, "batch", "queries", "heads", "key_dim")
        self.device = _tensors.device_of("q", q.device)
        self.args = _structs.AttendArgs(
            _tensors.ATTEND_SIZE, tokens=batch * queries, heads=heads, positive_empty_lse=True
        )
        self.args.dtype, self.args.scale = dtype_code("q", q.dtype), key_dim**-0.5 if scale is None else scale
        self.cache = self._describe_cache(q, cache, names, value_dim, fp8)
        row = heads * value_dim
        self.output = (batch, queries, heads, value_dim), (queries * row, row, value_dim, 1), q.dtype
        self.lse = (batch, heads, queries), (queries * heads, 1, heads), torch.float32
        address("attn_sink", sink, (heads,), torch.float32, q.device)
        if indices is not None:
            if causal:
                raise refuse("causal", "must be False with indices")
            self._check_lists(q, indices, counts, names)
        elif counts is not None:
            raise refuse(names.indices, f"is needed with {names.counts}")
        elif table is None or lengths is None:
            raise refuse("block_table" if table is None else "cache_seqlens", "is needed without indices")
        else:
            self.batch = _tensors.describe_batch(
                lengths, table, ("cache_seqlens", "block_table"), batch, q.device, causal
            )

    @staticmethod
    def _describe_cache(
        q: Tensor, cache: Tensor, names: _Names, value_dim: int, fp8: bool
    ) -> _structs.KvCache:
        count, size, _, _ = shape_of(names.cache, cache, "pages", "page_size", "1", "row")
        key_dim, dtype = q.shape[-1], q.dtype
        if not 0 < value_dim <= key_dim:
            raise refuse(names.value_dim, f"must be from 1 to the query's {key_dim}, not {value_dim}")
        if fp8:
            row_format, width = _tensors.FP8_DS_MLA, _tensors.DS_MLA_ROW_BYTES
            dtype = cache.dtype if cache.dtype in _BYTE_DTYPES else torch.uint8
        else:
            row_format, width = dtype_code("q", dtype), key_dim
        page_bytes = row_stride(names.cache, cache, (count, size, 1, width), dtype, q.device) * dtype.itemsize
        layout = row_format, count, size, 1, key_dim, value_dim
        return _structs.KvCache(_tensors.CACHE_SIZE, *layout, latent=True, page_bytes=page_bytes)

    def _check_lists(self, q: Tensor, indices: Tensor, counts: Tensor | None, names: _Names) -> None:
        self.args.top_k = top_k = shape_of(names.indices, indices, "batch", "queries", "top_k")[2]
        if not top_k:
            raise refuse(names.indices, "must list at least one slot for each query")
        address(names.indices, indices.contiguous(), (*q.shape[:2], top_k), torch.int32, q.device)
        address(names.counts, counts, q.shape[:1], torch.int32, q.device)

    def run(self, tensors: _Tensors) -> tuple[Tensor, Tensor]:
        """It fills in copies of the structs, so threads may share it."""
        q, pages, table, lengths, indices, counts, sink = tensors
        q = q.contiguous()
        output, lse = self.device.empty(*self.output), self.device.empty(*self.lse)
        args, cache = _copy_args(self.args), _copy_cache(self.cache)
        cache.data, args.cache = pages.data_ptr(), addressof(cache)
        args.queries, args.output, args.lse = q.data_ptr(), output.data_ptr(), lse.data_ptr()
        if indices is not None:
            indices = indices.contiguous()
            args.indices = indices.data_ptr()
        elif table is not None and lengths is not None:
            batch = _copy_batch(self.batch)
            batch.page_tables, batch.lengths, args.batch = (
                table.data_ptr(),
                lengths.data_ptr(),
                addressof(batch),
            )
        if counts is not None:
            counts = counts if q.shape[1] == 1 else counts[:, None].repeat(1, q.shape[1])
            args.index_counts = counts.data_ptr()
        if sink is not None:
            args.sinks = sink.data_ptr()
        self.device.attend(args)
        return output, lse


_copy_args, _copy_cache = _structs.AttendArgs.from_buffer_copy, _structs.KvCache.from_buffer_copy
_copy_batch = _structs.Batch.from_buffer_copy


class FlashMLASchedMeta:
    """Suits any call, since the kernels plan their work on the device each time. It remembers the last call,
    so that a model's other layers skip the checks."""

    _last: tuple[object, _Call] | None = None

    def _run(self, tensors: _Tensors, *settings: Any) -> tuple[Tensor, Tensor]:
        layouts = [
            (t.shape, t.stride(), t.dtype, t.device) if isinstance(t, Tensor) else type(t) for t in tensors
        ]
        last = self._last
        if last is None or last[0] != (layouts, settings):
            last = self._last = (layouts, settings), _Call(tensors, *settings)
        return last[1].run(tensors)


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def _merge(parts: list[tuple[Tensor, Tensor]], sink: Tensor | None) -> tuple[Tensor, Tensor]:
    """Several caches in one softmax."""
    lses = torch.stack([lse.masked_fill(lse == torch.inf, -torch.inf) for _, lse in parts])
    lse = lses.logsumexp(0)
    empty = lse == -torch.inf
    denominator = lse if sink is None else torch.logaddexp(lse, sink[:, None])
    shares = (lses - denominator.masked_fill(empty, 0)).exp().mT[..., None]
    output = (torch.stack([output for output, _ in parts]) * shares).sum(0)
    return output.to(parts[0][0].dtype).contiguous(), lse.masked_fill(empty, torch.inf)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives the output, [batch, queries, heads, head_dim_v], and the LSE, [batch, heads, queries].

    q              [batch, queries, heads, key_dim]
    k_cache        [pages, page_size, 1, key_dim], or rows of 656 bytes with `is_fp8_kvcache`
    block_table    int32 [batch, pages]; with `cache_seqlens`, int32 [batch], for dense attention
    indices        int32 [batch, queries, top_k]: makes it sparse, over these slots. -1 is skipped.
    topk_length    int32 [batch]: only so many leading indices count
    attn_sink      float32 [heads]: scales the output, and leaves the LSE as it is
    extra_k_cache  a second cache in the same sparse softmax, with its own indices and lengths
    """
    plan = tile_scheduler_metadata
    if not isinstance(plan, FlashMLASchedMeta):
        raise refuse("tile_scheduler_metadata", "must come from this module's get_mla_metadata")
    if num_splits is not None:
        raise refuse("num_splits", "must be None")
    if extra_k_cache is None and extra_indices_in_kvcache is None and extra_topk_length is None:
        tensors = q, k_cache, block_table, cache_seqlens, indices, topk_length, attn_sink
        return plan._run(tensors, _DECODE_NAMES, head_dim_v, softmax_scale, causal, is_fp8_kvcache)

    if extra_k_cache is None or extra_indices_in_kvcache is None or indices is None:
        raise refuse("extra_k_cache", "goes with indices and extra_indices_in_kvcache: give all three")
    settings = head_dim_v, softmax_scale, causal, is_fp8_kvcache
    first = plan._run((q, k_cache, None, None, indices, topk_length, None), _DECODE_NAMES, *settings)
    extra = q, extra_k_cache, None, None, extra_indices_in_kvcache, extra_topk_length, None
    address("attn_sink", attn_sink, (q.shape[2],), torch.float32, q.device)
    return _merge([first, _Call(extra, _EXTRA_NAMES, *settings).run(extra)], attn_sink)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    need_max_logits: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the output, [queries, heads, d_v], and the largest logits and the LSE, each [queries, heads].

    q            [queries, heads, key_dim]
    kv           [rows, 1, key_dim]
    indices      int32 [queries, 1, top_k]; those outside `kv` are skipped
    topk_length  int32 [queries]

    The kernels do not report the largest logit, so it takes a second pass: the LSE of logits that are 2^16
    times as large, divided by that, is within ln(top_k) / 2^16 of it. Without `need_max_logits` there is no
    second pass, and that result is empty.
    """
    shape_of("q", q, "queries", "heads", "key_dim")
    shape_of("kv", kv, "rows", "1", "key_dim")
    shape_of("indices", indices, "queries", "1", "top_k")
    tensors = q[:, None], kv[:, None], None, None, indices, topk_length, attn_sink
    call = _Call(tensors, _PREFILL_NAMES, d_v, sm_scale, False, False)
    output, lse = call.run(tensors)
    if not need_max_logits:
        return output[:, 0], lse.new_empty(0), lse[..., 0]
    call.args.scale *= _SHARPNESS
    max_logits = (call.run(tensors)[1] / _SHARPNESS).masked_fill(lse == torch.inf, -torch.inf)
    return output[:, 0], max_logits[..., 0], lse[..., 0]
