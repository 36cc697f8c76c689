"""Paged attention for PyTorch models, eager or compiled. Importing this registers two operations:

    order = torch.ops.latens.cache_update(key, value, layer_name)
    torch.ops.latens.attention(query, output, layer_name, scale, order)

They find the layer's cache and the step's batch in the forward context. The compiler sees neither, so it has
nothing to recompile for, and `order`, an empty tensor, is what keeps the update before the attention.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from ctypes import addressof
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from latens import _structs, _tensors
from latens._native import Error, c_string, int32, refuse
from latens._tensors import address, dtype_code, row_stride, shape_of

__all__ = ["Attention", "Batch", "KVCache", "LatentAttention", "forward_context"]

Backend = Literal["auto", "hopper", "cuda", "cpu", "reference"]
_FORMATS = _tensors.DTYPES | {torch.float8_e4m3fn: _tensors.FP8, torch.uint8: _tensors.FP8_DS_MLA}

_LEAST_CAP, _MOST_CAP = 1e-9, 1e9


def _row_width(kv_heads: int, key_dim: int, value_dim: int, latent: bool, dtype: torch.dtype) -> int:
    if dtype == torch.uint8:
        return _tensors.DS_MLA_ROW_BYTES
    return key_dim if latent else kv_heads * (key_dim + value_dim)


class KVCache:
    """One layer's rows, in `pages`: [page_count, page_size, row]. Pages may lie apart, as in a slice.

    A row is `kv_heads` keys and then as many values. If `latent`, it is one key, whose first `value_dim`
    elements are the value. The dtype gives the format: float32, bfloat16, float8_e4m3fn under the two scales,
    or uint8 for the 656-byte rows of fp8_ds_mla.
    """

    def __init__(
        self,
        pages: Tensor,
        *,
        key_dim: int,
        value_dim: int,
        kv_heads: int = 1,
        latent: bool = False,
        key_scale: float = 1.0,
        value_scale: float = 1.0,
    ) -> None:
        count, size, _ = shape_of("pages", pages, "page_count", "page_size", "row")
        if pages.dtype not in _FORMATS:
            raise refuse("pages", f"must have a dtype among {list(_FORMATS)}, not {pages.dtype}")
        heads = int32("kv_heads", kv_heads), int32("key_dim", key_dim), int32("value_dim", value_dim)
        shape = count, size, _row_width(*heads, latent, pages.dtype)
        page_bytes = row_stride("pages", pages, shape, pages.dtype, pages.device) * pages.element_size()
        self._pages = pages
        self._device = _tensors.device_of("pages", pages.device)
        self._key_row = (key_dim - value_dim,) if latent else (kv_heads, key_dim)
        self._value_row = (value_dim,) if latent else (kv_heads, value_dim)
        layout = _FORMATS[pages.dtype], int32("pages", count), int32("pages", size), *heads, latent
        self._struct = _structs.KvCache(
            _tensors.CACHE_SIZE, *layout, key_scale, value_scale, page_bytes, pages.data_ptr()
        )

    @property
    def pages(self) -> Tensor:
        return self._pages


class Batch:
    """One step's sequences, in int32 tensors on the caches' device. They are not copied: to replay a CUDA
    graph, change their values in place.

    lengths       [sequences]: rows in the cache, this step's included
    page_tables   [sequences, pages]
    slots         [tokens]: where each token's row goes, or -1. None writes nothing.
    query_starts  [sequences + 1]; tokens from the last entry on are padding. None splits them evenly.
    max_queries   the most queries that a sequence has, with `query_starts`. 0 means any, and is slower.
    """

    def __init__(
        self,
        *,
        lengths: Tensor,
        page_tables: Tensor,
        slots: Tensor | None,
        query_starts: Tensor | None = None,
        max_queries: int = 0,
        causal: bool = True,
    ) -> None:
        (sequences,) = shape_of("lengths", lengths, "sequences")
        self._device = device = lengths.device
        self._tensors = lengths, page_tables, query_starts  # kept alive
        self._slots = slots
        names = "lengths", "page_tables"
        self._struct = _tensors.describe_batch(lengths, page_tables, names, sequences, device, causal)
        self._struct.query_starts = address(
            "query_starts", query_starts, (sequences + 1,), torch.int32, device
        )
        self._struct.max_queries = int32("max_queries", max_queries)


class _Context(NamedTuple):
    caches: Mapping[str, KVCache]
    batch: Batch | Mapping[str, Batch] | None
    backend: bytes


_context: ContextVar[_Context | None] = ContextVar("latens forward context", default=None)


@contextlib.contextmanager
def forward_context(
    caches: Mapping[str, KVCache], batch: Batch | Mapping[str, Batch] | None, backend: Backend = "auto"
) -> Iterator[None]:
    """Gives this thread's operations their caches and batch, by layer name. Enter it outside compiled code.

    Without a batch, as when profiling memory, nothing is written and attention gives zeros.
    """
    token = _context.set(_Context(caches, batch, c_string("backend", backend)))
    try:
        yield
    finally:
        _context.reset(token)


def _find(layer_name: str) -> tuple[KVCache, Batch, bytes] | None:
    context = _context.get()
    if context is None:
        raise Error(
            f"layer '{layer_name}' was called outside a latens.attention.forward_context", "forward_context"
        )
    caches, batches, backend = context
    if batches is None:
        return None
    cache = caches.get(layer_name)
    batch = batches if isinstance(batches, Batch) else batches.get(layer_name)
    if not isinstance(cache, KVCache) or batch is None:
        lacking = "Batch" if batch is None else "KVCache"
        raise refuse("layer_name", f"is '{layer_name}', for which the forward context has no {lacking}")
    if batch._device != cache._device.device:
        raise refuse("batch", f"must be on device {cache._device.device} with the cache, not {batch._device}")
    return cache, batch, backend


def _cache_update(key: Tensor, value: Tensor, layer_name: str) -> Tensor:
    found = _find(layer_name)
    if found and found[1]._slots is not None:
        cache, batch, _ = found
        tokens, dtype, device = key.shape[0] if key.dim() else 0, key.dtype, batch._device
        code = dtype_code("key", dtype)
        key_stride = row_stride("key", key, (tokens, *cache._key_row), dtype, device)
        value_stride = row_stride("value", value, (tokens, *cache._value_row), dtype, device)
        slots = address("slots", batch._slots, (tokens,), torch.int32, device)
        rows = key.data_ptr(), value.data_ptr(), key_stride, value_stride
        cache._device.cache_update(
            _structs.CacheUpdateArgs(
                _tensors.UPDATE_SIZE, addressof(cache._struct), tokens, code, *rows, slots
            )
        )
        return cache._device.empty((0,), (1,), dtype)
    return key.new_empty(0)


def _attention(
    query: Tensor,
    output: Tensor,
    layer_name: str,
    scale: float,
    order: Tensor | None = None,
    indices: Tensor | None = None,
    index_counts: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sliding_window: int | None = None,
    logits_soft_cap: float | None = None,
) -> None:
    found = _find(layer_name)
    if not found:
        output.zero_()
        return
    cache, batch, backend = found
    tokens, heads, _ = shape_of("query", query, "tokens", "heads", "key_dim")
    dtype, device, layout = query.dtype, batch._device, cache._struct
    args = _structs.AttendArgs(
        _tensors.ATTEND_SIZE,
        addressof(layout),
        addressof(batch._struct),
        tokens,
        heads,
        dtype_code("query", dtype),
        scale,
    )
    args.query_stride = row_stride("query", query, (tokens, heads, layout.key_dim), dtype, device)
    args.output_stride = row_stride("output", output, (tokens, heads, layout.value_dim), dtype, device)
    args.queries, args.output, args.backend = query.data_ptr(), output.data_ptr(), backend
    if indices is not None:
        args.top_k = top_k = shape_of("indices", indices, "tokens", "top_k")[1]
        if not top_k:
            raise refuse("indices", "must list at least one position for each token")
        args.indices = address("indices", indices, (tokens, top_k), torch.int32, device)
    if index_counts is not None:
        args.index_counts = address("index_counts", index_counts, (tokens,), torch.int32, device)
    if sinks is not None:
        args.sinks = address("sinks", sinks, (heads,), torch.float32, device)
    if alibi_slopes is not None:
        args.alibi_slopes = address("alibi_slopes", alibi_slopes, (heads,), torch.float32, device)
    if sliding_window is not None:
        if not 0 < sliding_window < 2**31:
            raise refuse("sliding_window", f"must be a positive 32-bit integer or None, not {sliding_window}")
        args.window = sliding_window
    if logits_soft_cap:
        if not _LEAST_CAP <= logits_soft_cap <= _MOST_CAP:
            raise refuse(
                "logits_soft_cap",
                f"must be from {_LEAST_CAP:g} to {_MOST_CAP:g}, 0 or None, not {logits_soft_cap}",
            )
        args.soft_cap = logits_soft_cap
    cache._device.attend(args)


# The plain Library dispatches several times faster than torch.library.custom_op. The tag keeps the compiler
# from making CUDA graphs unasked, which would go on reading the batch that they were captured with.
_library = torch.library.Library("latens", "DEF")
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
_library.define("cache_update(Tensor key, Tensor value, str layer_name) -> Tensor", tags=_TAGS)
_library.define(
    "attention(Tensor query, Tensor(a!) output, str layer_name, float scale, Tensor? order=None,"
    " Tensor? indices=None, Tensor? index_counts=None, Tensor? sinks=None, Tensor? alibi_slopes=None,"
    " int? sliding_window=None, float? logits_soft_cap=None) -> ()",
    tags=_TAGS,
)
_library.impl("cache_update", _cache_update, "CompositeExplicitAutograd")
_library.impl("attention", _attention, "CompositeExplicitAutograd")
torch.library.register_fake("latens::cache_update", lambda key, *_: key.new_empty(0), lib=_library)
torch.library.register_fake("latens::attention", lambda *_: None, lib=_library)
torch.fx.node.has_side_effect(torch.ops.latens.cache_update.default)


class _Layer(torch.nn.Module):
    """A layer has no weights and no state: `name` finds its cache in the forward context.

    With `sliding_window`, a query sees only keys fewer than so many positions away. With `logits_soft_cap`, a
    score becomes cap * tanh(score / cap). Then `alibi_slopes` times the distance is subtracted.
    """

    def __init__(
        self,
        name: str,
        scale: float,
        kv_heads: int,
        key_dim: int,
        value_dim: int,
        latent: bool,
        sliding_window: int | None,
        logits_soft_cap: float | None,
    ) -> None:
        super().__init__()
        self.name, self.scale = name, scale
        self.sliding_window, self.logits_soft_cap = sliding_window, logits_soft_cap
        self.kv_heads, self.key_dim, self.value_dim, self.latent = kv_heads, key_dim, value_dim, latent

    def allocate_cache(
        self, page_count: int, page_size: int, dtype: torch.dtype, device: torch.device | str | None = None
    ) -> KVCache:
        """An uninitialised cache of this layer's shape. See KVCache for the dtypes."""
        width = _row_width(self.kv_heads, self.key_dim, self.value_dim, self.latent, dtype)
        pages = torch.empty(page_count, page_size, width, dtype=dtype, device=device)
        return KVCache(
            pages, key_dim=self.key_dim, value_dim=self.value_dim, kv_heads=self.kv_heads, latent=self.latent
        )

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, *tensors: Tensor | None) -> Tensor:
        output = query.new_empty(*query.shape[:-1], self.value_dim)
        order = torch.ops.latens.cache_update.default(key, value, self.name)
        torch.ops.latens.attention.default(
            query, output, self.name, self.scale, order, *tensors, self.sliding_window, self.logits_soft_cap
        )
        return output


class Attention(_Layer):
    """Grouped-query attention. `value_dim` defaults to `key_dim`, and `scale` to its inverse square root."""

    def __init__(
        self,
        name: str,
        *,
        kv_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        scale: float | None = None,
        sliding_window: int | None = None,
        logits_soft_cap: float | None = None,
    ) -> None:
        scale = key_dim**-0.5 if scale is None else scale
        super().__init__(
            name, scale, kv_heads, key_dim, value_dim or key_dim, False, sliding_window, logits_soft_cap
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
    ) -> Tensor:
        """Takes [tokens, heads, key_dim], [tokens, kv_heads, key_dim] and [tokens, kv_heads, value_dim],
        rotated already. `sinks` and `alibi_slopes` are float32 [heads]. Gives [tokens, heads, value_dim]."""
        return self._attend(query, key, value, None, None, sinks, alibi_slopes)


class LatentAttention(_Layer):
    """MLA, dense or sparse, in its absorbed form."""

    def __init__(
        self,
        name: str,
        *,
        latent_dim: int,
        rope_dim: int,
        scale: float,
        sliding_window: int | None = None,
        logits_soft_cap: float | None = None,
    ) -> None:
        super().__init__(
            name, scale, 1, latent_dim + rope_dim, latent_dim, True, sliding_window, logits_soft_cap
        )

    def forward(
        self,
        query: Tensor,
        latent: Tensor,
        rope_key: Tensor,
        up_projection: Tensor,
        *,
        indices: Tensor | None = None,
        index_counts: Tensor | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
    ) -> Tensor:
        """Gives [tokens, heads, value_dim].

        query          [tokens, heads, nope_dim + rope_dim], its end rotated
        latent         [tokens, latent_dim], normalised
        rope_key       [tokens, rope_dim], rotated
        up_projection  [heads * (nope_dim + value_dim), latent_dim]: the weight of kv_b_proj
        indices        int32 [tokens, top_k]: makes it sparse, over these positions of the token's sequence
        index_counts   int32 [tokens]: only so many leading indices count
        sinks          float32 [heads]
        alibi_slopes   float32 [heads]. These, a window and a soft cap are refused with `indices`.
        """
        _, heads, head_dim = shape_of("query", query, "tokens", "heads", "nope_dim + rope_dim")
        rows, columns = shape_of(
            "up_projection", up_projection, "heads * (nope_dim + value_dim)", "latent_dim"
        )
        nope_dim = head_dim - (self.key_dim - self.value_dim)
        if columns != self.value_dim or rows % heads or not 0 < nope_dim < rows // heads:
            raise refuse(
                "up_projection", f"of shape {[rows, columns]} does not suit a query of {list(query.shape)}"
            )
        if up_projection.dtype != query.dtype or up_projection.device != query.device:
            raise refuse(
                "up_projection", f"must have the query's dtype {query.dtype} and device {query.device}"
            )
        maps = torch.unflatten(up_projection, 0, (heads, -1))
        absorbed = (query[..., :nope_dim].transpose(0, 1) @ maps[:, :nope_dim]).transpose(0, 1)
        query = torch.cat([absorbed, query[..., nope_dim:]], -1).contiguous()
        latents = self._attend(query, rope_key, latent, indices, index_counts, sinks, alibi_slopes)
        return (latents.transpose(0, 1) @ maps[:, nope_dim:].mT).transpose(0, 1).contiguous()
