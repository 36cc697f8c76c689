"""FlashMLA's functions, with its signatures and conventions: `from latens import flash_mla`.

They also take any number of heads, any top-k, any page size that is a power of two, float32, and CPU tensors.
A query that sees nothing gives an output of zero and an LSE of +infinity.
"""

from ctypes import addressof

import torch
from torch import Tensor

from latens import _structs, _tensors
from latens._native import refuse
from latens._tensors import address, dtype_code, row_stride, shape_of

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

_BYTE_DTYPES = torch.uint8, torch.int8, torch.float8_e4m3fn
_SHARPNESS = 2.0**16


class FlashMLASchedMeta:
    """Holds nothing, and suits any call: the kernels plan their work on the device each time."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def _describe_cache(name: str, cache: Tensor, q: Tensor, value_dim: int, fp8: bool) -> _structs.KvCache:
    count, size, _, _ = shape_of(name, cache, "pages", "page_size", "1", "row")
    key_dim, dtype = q.shape[-1], q.dtype
    if not 0 < value_dim <= key_dim:
        raise refuse("head_dim_v", f"must be from 1 to the query's {key_dim}, not {value_dim}")
    if fp8:
        row_format, width = _tensors.FP8_DS_MLA, _tensors.DS_MLA_ROW_BYTES
        dtype = cache.dtype if cache.dtype in _BYTE_DTYPES else torch.uint8
    else:
        row_format, width = dtype_code("q", dtype), key_dim
    page_bytes = row_stride(name, cache, (count, size, 1, width), dtype, q.device) * dtype.itemsize
    return _structs.KvCache(
        _tensors.CACHE_SIZE,
        row_format,
        count,
        size,
        1,
        key_dim,
        value_dim,
        True,
        1,
        1,
        page_bytes,
        cache.data_ptr(),
    )


def _begin(q: Tensor, cache: _structs.KvCache, scale: float) -> tuple[_structs.AttendArgs, Tensor, Tensor]:
    """The arguments for a contiguous `q` of [batch, queries, heads, key_dim], with their output and LSE."""
    batch, queries, heads, _ = q.shape
    output = q.new_empty(batch, queries, heads, cache.value_dim)
    lse = q.new_empty_strided((batch, heads, queries), (queries * heads, 1, heads), dtype=torch.float32)
    args = _structs.AttendArgs(
        _tensors.ATTEND_SIZE, addressof(cache), None, batch * queries, heads, dtype_code("q", q.dtype), scale
    )
    args.queries, args.output, args.lse = q.data_ptr(), output.data_ptr(), lse.data_ptr()
    args.positive_empty_lse = True
    return args, output, lse


def _attend_sparse(
    q: Tensor,
    cache: _structs.KvCache,
    scale: float,
    indices: Tensor,
    lengths: Tensor | None,
    sink: Tensor | None,
    names: tuple[str, str] = ("indices", "topk_length"),
) -> tuple[Tensor, Tensor]:
    args, output, lse = _begin(q, cache, scale)
    (batch, queries, heads, _), device = q.shape, q.device
    args.top_k = top_k = shape_of(names[0], indices, "batch", "queries", "top_k")[2]
    if not top_k:
        raise refuse(names[0], "must list at least one slot for each query")
    indices = indices.contiguous()
    args.indices = address(names[0], indices, (batch, queries, top_k), torch.int32, device)
    args.index_counts = address(names[1], lengths, (batch,), torch.int32, device)
    if lengths is not None and queries > 1:
        lengths = lengths[:, None].repeat(1, queries)
        args.index_counts = lengths.data_ptr()
    args.sinks = address("attn_sink", sink, (heads,), torch.float32, device)
    _tensors.device_of("q", device).attend(args)
    return output, lse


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
    batch, _, heads, key_dim = shape_of("q", q, "batch", "queries", "heads", "key_dim")
    if num_splits is not None:
        raise refuse("num_splits", "must be None")
    if extra_k_cache is None and (extra_indices_in_kvcache is not None or extra_topk_length is not None):
        raise refuse("extra_k_cache", "is needed with extra_indices_in_kvcache and extra_topk_length")
    q, device = q.contiguous(), q.device
    scale = key_dim**-0.5 if softmax_scale is None else softmax_scale
    cache = _describe_cache("k_cache", k_cache, q, head_dim_v, is_fp8_kvcache)

    if indices is None:
        if topk_length is not None or extra_k_cache is not None:
            raise refuse("indices", "is needed with topk_length and extra_k_cache")
        if block_table is None or cache_seqlens is None:
            raise refuse(
                "block_table" if block_table is None else "cache_seqlens", "is needed without indices"
            )
        names = "cache_seqlens", "block_table"
        sequences = _tensors.describe_batch(cache_seqlens, block_table, names, batch, device, causal)
        args, output, lse = _begin(q, cache, scale)
        args.batch = addressof(sequences)
        args.sinks = address("attn_sink", attn_sink, (heads,), torch.float32, device)
        _tensors.device_of("q", device).attend(args)
        return output, lse

    if causal:
        raise refuse("causal", "must be False with indices")
    if extra_k_cache is None:
        return _attend_sparse(q, cache, scale, indices, topk_length, attn_sink)
    names = "extra_indices_in_kvcache", "extra_topk_length"
    if extra_indices_in_kvcache is None:
        raise refuse(names[0], "is needed with extra_k_cache")
    address("attn_sink", attn_sink, (heads,), torch.float32, device)
    extra = _describe_cache("extra_k_cache", extra_k_cache, q, head_dim_v, is_fp8_kvcache)
    first = _attend_sparse(q, cache, scale, indices, topk_length, None)
    second = _attend_sparse(q, extra, scale, extra_indices_in_kvcache, extra_topk_length, None, names)
    return _merge([first, second], attn_sink)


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
    q = q.contiguous()[:, None]
    cache = _describe_cache("kv", kv[:, None], q, d_v, False)
    output, lse = _attend_sparse(q, cache, sm_scale, indices, topk_length, attn_sink)
    if not need_max_logits:
        return output[:, 0], lse.new_empty(0), lse[..., 0]
    _, sharp = _attend_sparse(q, cache, sm_scale * _SHARPNESS, indices, topk_length, None)
    max_logits = (sharp / _SHARPNESS).masked_fill(lse == torch.inf, -torch.inf)
    return output[:, 0], max_logits[..., 0], lse[..., 0]
