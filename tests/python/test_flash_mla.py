"""latens.flash_mla against the definitions of FlashMLA's results."""

import pytest
import torch
import torch_reference as reference
from torch_reference import assert_close

from latens.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

pytestmark = pytest.mark.device


@pytest.fixture
def random(device):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return lambda *shape: torch.randn(shape).to(device, torch.bfloat16)


def lists(queries, top_k, rows, device):
    """With -1 and slots past the last, and no slot twice. The first query has none."""
    indices = torch.rand(queries, rows + 9).argsort()[:, :top_k].int() - 1
    indices[0] = -1
    return indices.to(device)


def sinks_for(heads, device):
    return torch.cat([torch.tensor([-torch.inf, torch.inf]), 3 + torch.randn(heads - 2)]).to(device)


def assert_logits(actual, expected):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double().cpu(), expected, atol=5e-3, rtol=0)


def assert_lse(actual, expected):
    assert_logits(actual, expected.masked_fill(expected == -torch.inf, torch.inf))


@pytest.mark.parametrize(
    "heads, queries, page_size, causal", [(16, 1, 64, False), (5, 3, 16, True), (20, 2, 1, False)]
)
def test_dense(random, device, heads, queries, page_size, causal):
    lengths, width = [130, 0, 1, 64], 192 // page_size
    q, rows = random(4, queries, heads, 576), random(4, 192, 1, 576)
    table = torch.randperm(4 * width, dtype=torch.int32).view(4, width).to(device)
    for sequence, length in zip(rows, lengths, strict=True):
        sequence[length:] = torch.nan
    cache = rows.view(-1, page_size, 1, 576)[table.flatten().argsort()]
    arguments = (
        table,
        torch.tensor(lengths, dtype=torch.int32, device=device),
        512,
        *get_mla_metadata(None, 1, 1),
    )
    flash_mla_with_kvcache(
        -q, -cache, table * 0, arguments[1] * 0, *arguments[2:], causal=causal
    )  # another layer's
    output, lse = flash_mla_with_kvcache(q, cache, *arguments, causal=causal)
    assert output.shape == (4, queries, heads, 512) and lse.shape == (4, heads, queries)
    for i, length in enumerate(lengths):
        seen = reference.causal(queries, length) | (not causal)
        expected = reference.attend(q[i], rows[i, :length], rows[i, :length, :, :512], seen, 576**-0.5)
        assert_close(output[i], expected[0])
        assert_lse(lse[i].T, expected[1])


@pytest.mark.parametrize("heads, queries, extra", [(64, 1, False), (7, 2, False), (4, 2, True)])
def test_sparse_decode(random, device, heads, queries, extra):
    q, sinks = random(3, queries, heads, 576), sinks_for(heads, device)
    arguments, all_values, seen = [], [], []
    for counts in [[100, 37, 0], [0, 100, 5]][: 1 + extra]:
        packed, values = reference.pack_ds_mla(random(2, 64, 1, 576).cpu())
        indices, counts = (
            lists(3 * queries, 100, 128, device),
            torch.tensor(counts, dtype=torch.int32, device=device),
        )
        arguments.append((packed.to(device).view(torch.float8_e4m3fn), indices.view(3, queries, 100), counts))
        all_values.append(values.flatten(0, 1))
        seen.append(reference.listed(indices, counts.repeat_interleave(queries), 128))
    cache, indices, counts = arguments[0]
    options = dict(is_fp8_kvcache=True, indices=indices, topk_length=counts, attn_sink=sinks)
    if extra:
        options |= zip(
            ["extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"], arguments[1], strict=True
        )
    output, lse = flash_mla_with_kvcache(q, cache, None, None, 512, *get_mla_metadata(), 0.07, **options)
    rows = torch.cat(all_values)
    expected = reference.attend(q.flatten(0, 1), rows, rows[..., :512], torch.cat(seen, 1), 0.07, sinks)
    assert_close(output.flatten(0, 1), expected[0])
    assert_lse(lse.mT.flatten(0, 1), expected[1])


@pytest.mark.parametrize("heads, key_dim", [(64, 576), (3, 512)])
def test_sparse_prefill(random, device, heads, key_dim):
    q, kv, sinks = random(5, heads, key_dim), random(150, 1, key_dim), sinks_for(heads, device)
    indices, counts = (
        lists(5, 128, 150, device),
        torch.tensor([9, 128, 1, 0, 999], dtype=torch.int32, device=device),
    )
    output, max_logits, lse = flash_mla_sparse_fwd(q, kv, indices[:, None], 0.07, 512, sinks, counts)
    expected = reference.attend(q, kv, kv[..., :512], reference.listed(indices, counts, 150), 0.07, sinks)
    assert_close(output, expected[0])
    assert_lse(lse, expected[1])
    assert_logits(max_logits, expected[2])
    quick = flash_mla_sparse_fwd(q, kv, indices[:, None], 0.07, 512, sinks, counts, need_max_logits=False)
    assert torch.equal(quick[0], output) and torch.equal(quick[2], lse)


def test_mistakes_are_named(random, device):
    ones = torch.ones(2, 1, 1, dtype=torch.int32, device=device)
    good = dict(
        q=random(2, 1, 4, 576),
        k_cache=random(2, 64, 1, 576),
        block_table=ones[:, 0],
        cache_seqlens=ones[:, 0, 0],
    )
    good |= dict(head_dim_v=512, tile_scheduler_metadata=get_mla_metadata()[0])
    flash_mla_with_kvcache(**good)  # the plan remembers this call, and must not take the others for it
    for name, changes in [
        ("q", dict(q=good["q"].half())),
        ("q", dict(q=good["q"].to("meta"), k_cache=good["k_cache"].to("meta"), indices=ones.to("meta"))),
        ("k_cache", dict(k_cache=random(2, 64, 2, 576))),
        ("k_cache", dict(is_fp8_kvcache=True)),
        ("k_cache", dict(k_cache=good["k_cache"].to("meta"))),
        ("block_table", dict(block_table=ones[:, 0].long())),
        ("block_table", dict(block_table=None)),
        ("cache_seqlens", dict(cache_seqlens=ones[0, 0])),
        ("head_dim_v", dict(head_dim_v=2**32 + 512)),
        ("tile_scheduler_metadata", dict(tile_scheduler_metadata=None)),
        ("extra_k_cache", dict(indices=ones, extra_indices_in_kvcache=ones)),
        ("num_splits", dict(num_splits=ones)),
        ("causal", dict(indices=ones, causal=True)),
        ("indices", dict(indices=ones[:1])),
        ("indices", dict(topk_length=ones[:, 0, 0])),
        ("attn_sink", dict(indices=ones, attn_sink=random(4))),
    ]:
        with pytest.raises(ValueError, match=f"^'{name}'"):
            flash_mla_with_kvcache(**good | changes)
