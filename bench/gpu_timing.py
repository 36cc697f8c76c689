"""Times a peer's torch code as `latens bench` times kernels: one CUDA graph, from a cold L2."""

import statistics
import time
from collections.abc import Callable

import torch

FLUSH_BYTES = 512 << 20
REST_SECONDS = 0.1  # lets a clock that the power limit has lowered recover


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def replay_microseconds(work: Callable[[], object], replays: int) -> float:
    """The median time of `work`. It runs once before the capture, to plan, tune or compile."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    time.sleep(REST_SECONDS)
    graph.replay()  # the first launch also uploads it
    flush = torch.ones(FLUSH_BYTES // 4, device="cuda")
    start, end = torch.Event("cuda", enable_timing=True), torch.Event("cuda", enable_timing=True)
    times = []
    for _ in range(replays):
        flush.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
    return statistics.median(times)
