"""Attention as PyTorch computes it in float64, and the FP8 rows as vLLM writes them."""

import torch

TOLERANCES = {torch.float32: dict(atol=2e-5, rtol=2e-5), torch.bfloat16: dict(atol=2e-2, rtol=2e-2)}


def attend(query, keys, values, seen, scale, sinks=None, soft_cap=None, bias=0):
    """Takes [queries, heads, dim], [rows, kv_heads, dim] twice, and a mask [queries, rows]. Gives the
    output, the LSE and the largest logit."""
    keys, values = (
        x.double().cpu().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values)
    )
    scores = scale * torch.einsum("qhd,khd->qhk", query.double().cpu(), keys)
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    scores = (scores + bias).masked_fill(~seen[:, None], -torch.inf)
    lse = scores.logsumexp(-1)
    denominator = lse if sinks is None else torch.logaddexp(lse, sinks.double().cpu())
    output = torch.einsum("qhk,khd->qhd", (scores - denominator[..., None]).exp().nan_to_num(), values)
    return output, lse, torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).amax(-1)


def causal(queries, rows):
    return torch.ones(queries, rows, dtype=torch.bool).tril(rows - queries)


def distances(queries, rows):
    """[queries, rows], for queries that are the last rows."""
    return (torch.arange(rows - queries, rows)[:, None] - torch.arange(rows)).abs()


def alibi(slopes, queries, rows):
    return -slopes.double().cpu()[:, None] * distances(queries, rows)[:, None]


def listed(indices, counts, rows):
    """The mask of lists [queries, top_k]."""
    counted = torch.arange(indices.shape[1]) < counts.cpu()[:, None]
    return ((indices.cpu()[..., None] == torch.arange(rows)) & counted[..., None]).any(1)


def pack_ds_mla(rows):
    """[..., 576] as rows of 656 bytes, and the values that those hold."""
    tiles = rows[..., :512].float().unflatten(-1, (4, 128))
    largest = tiles.abs().amax(-1, keepdim=True)
    floor = torch.where((largest > 0) & (largest < 2**-9), 0, 1e-4)  # vLLM has 1e-4 for every tile
    scales = (largest / 448).maximum(floor).log2().ceil().exp2()
    latent, rope = (tiles / scales).to(torch.float8_e4m3fn), rows[..., 512:].bfloat16().contiguous()
    packed = torch.cat([x.view(torch.uint8) for x in (latent.flatten(-2), scales.flatten(-2), rope)], -1)
    return packed, torch.cat([(latent.float() * scales).flatten(-2), rope.float()], -1)


def assert_close(actual, expected, dtype=None):
    torch.testing.assert_close(
        actual.double().cpu(), expected.double().cpu(), **TOLERANCES[dtype or actual.dtype]
    )
