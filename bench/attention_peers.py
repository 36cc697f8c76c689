"""FlashMLA and cuDNN on a row of `latens bench attention`: as many calls, each on inputs of its own."""

import importlib
import importlib.util
from collections.abc import Callable

import torch
from gpu_timing import normal, replay_microseconds
from harness import Json
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

LATENT, ROPE, NOPE, VALUE = 512, 64, 128, 128
PAGE = 64

Work = Callable[[], object]  # returns its outputs, so that no two calls write to the same memory


def sequence_lengths(row: Json) -> list[int]:
    """A context of 0 stands for the ragged batch, whose lengths spread from 256 to 32,768."""
    return [row["context"] or int(256 * 128 ** (37 * i % 64 / 63)) for i in range(row["batch"])]


def flash_mla_work(row: Json) -> Work:
    """Attention and its merge. The planner runs in the first call only, which is not timed."""
    flash_mla = importlib.import_module("flash_mla")
    calls = row["calls"]
    lengths = torch.tensor(sequence_lengths(row), dtype=torch.int32, device="cuda")
    pages = (lengths + PAGE - 1) // PAGE
    used = torch.arange(int(pages.max()), device="cuda") < pages[:, None]
    cache = normal(calls * int(pages.sum()), PAGE, 1, LATENT + ROPE)
    tables = lengths.new_zeros((calls, *used.shape))
    tables[:, used] = torch.randperm(len(cache), dtype=torch.int32, device="cuda").view(calls, -1)
    queries = normal(calls, row["batch"], row["s_q"], row["heads"], LATENT + ROPE)
    plan = flash_mla.get_mla_metadata()
    scale = (NOPE + ROPE) ** -0.5
    return lambda: [
        flash_mla.flash_mla_with_kvcache(
            query, cache, table, lengths, LATENT, *plan, softmax_scale=scale, causal=True
        )
        for query, table in zip(queries, tables, strict=True)
    ]


def cudnn_work(row: Json) -> Work:
    """Always on contiguous keys. A ragged batch takes one launch for each sequence."""
    batches = [(row["batch"], row["context"])] if row["context"] else [(1, n) for n in sequence_lengths(row)]
    inputs = [
        [normal(batch, row["heads"], length, width) for width in (NOPE + ROPE, NOPE + ROPE, VALUE)]
        for batch, length in batches * row["calls"]
    ]
    return lambda: [scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in inputs]


def time_peer(device: str, row: Json, replays: int) -> float | None:
    """Microseconds a call, or None if the peer is not installed or cannot run this row on `device`."""
    if not torch.cuda.is_available() or torch.cuda.get_device_name() != device:
        return None
    if torch.cuda.get_device_capability() != (9, 0):  # both need Hopper for these widths
        return None
    if row["suite"].startswith("sparse-"):
        return None
    decode = row["suite"] == "dense-decode"
    if decode and not importlib.util.find_spec("flash_mla"):
        return None
    if not decode and row["context"] not in (0, row["s_q"]):  # torch would align the mask to the first key
        return None
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        work = flash_mla_work(row) if decode else cudnn_work(row)
        return replay_microseconds(work, replays) / int(row["calls"])
