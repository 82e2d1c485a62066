"""Times work on a device."""

import statistics
import time
from collections.abc import Callable

import torch

from vllm_graft.devices.device import runtime


def wall_ms(run: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """The median time of one call from an idle device, launches included."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run()
        if device.type != "cpu":
            runtime(device).synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])
