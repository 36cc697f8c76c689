"""What the Python binding adds to an eager call: the time to queue it, less that of the C function.

python bench/binding.py [--device cpu]
"""

import argparse
import ctypes
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from latens import flash_mla
from latens._native import library
from latens.attention import Batch, LatentAttention, forward_context

CALLS, ROUNDS = 100, 15  # a round fits in the GPU's queue, so the host never waits


def microseconds(call: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append(time.perf_counter() - start)
        if device == "cuda":
            torch.cuda.synchronize()
    return min(times) / CALLS * 1e6


def report(name: str, call: Callable[[], object], function_name: str, device: str) -> None:
    """Times the C function from within one call, on the very arguments that the binding gives it."""
    function, in_c = getattr(library, function_name), []

    def timed(*arguments: Any) -> int:
        in_c.append(microseconds(lambda: function(*arguments), device))
        return int(function(*arguments))

    whole = microseconds(call, device)
    with mock.patch.object(library, function_name, timed):
        call()
    # Crossing into C is the binding's cost too.
    nothing = (ctypes.c_void_p(),) * 3
    added = whole - in_c[0] + microseconds(lambda: library.latens_free(*nothing), device)
    print(f"{name:32} {whole:6.1f} us a call, {added:5.1f} of them in the binding")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    device = parser.parse_args().device
    torch.set_default_device(device)
    query, output, row = (
        torch.zeros(1, *shape, dtype=torch.bfloat16) for shape in [(16, 576), (16, 512), (576,)]
    )
    key, value, q = row[:, 512:], row[:, :512], query[None]
    lengths, table = torch.ones(1, dtype=torch.int32), torch.zeros(1, 1, dtype=torch.int32)
    cache = LatentAttention("a", latent_dim=512, rope_dim=64, scale=1).allocate_cache(1, 64, torch.bfloat16)
    torch.set_default_device(None)
    pages, plan, ops = cache.pages.zero_()[:, :, None], flash_mla.get_mla_metadata(), torch.ops.latens

    with forward_context({"a": cache}, Batch(lengths=lengths, page_tables=table, slots=table[0])):
        order = ops.cache_update(key, value, "a")
        report("cache_update", lambda: ops.cache_update(key, value, "a"), "latens_cache_update", device)
        report("attention", lambda: ops.attention(query, output, "a", 1.0, order), "latens_attend", device)
    dense = q, pages, table, lengths, 512, *plan
    report(
        "flash_mla_with_kvcache", lambda: flash_mla.flash_mla_with_kvcache(*dense), "latens_attend", device
    )


if __name__ == "__main__":
    main()
