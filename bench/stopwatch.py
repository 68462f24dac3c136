"""The stopwatch of PyTorch's side, which measures as timing.rs does."""

import time
from collections.abc import Callable


def microseconds(work: Callable[[], object], seconds: float = 0.25) -> float:
    """The time of one call in the best batch, of at least five batches and at least `seconds`."""
    work()
    start = time.perf_counter()
    work()
    calls = max(1, int(0.005 / max(time.perf_counter() - start, 1e-7)))
    begin = time.perf_counter()
    batches: list[float] = []
    while len(batches) < 5 or time.perf_counter() - begin < seconds:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        batches.append((time.perf_counter() - start) / calls)
    return min(batches) * 1e6


def clock(name: str, work: Callable[[], object]) -> None:
    print(f"{name}\t{microseconds(work):.3f}", flush=True)
