"""Spreads a sweep's local jobs over the visible GPUs, by restricting each worker to one of them.

Torch's current device is local to a thread, and an env's subprocesses do not inherit it, so the
restriction uses `CUDA_VISIBLE_DEVICES`.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

from hybrid_search._utils.processes import Worker

_VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"


class _GpuCounter:
    """Counts GPUs in a worker, because the sweep's own process does not import torch."""

    def count_gpus(self) -> int:
        import torch

        # The fork server has the variables of an earlier moment.
        os.environ.pop(_VISIBLE_DEVICES_VARIABLE, None)
        return torch.cuda.device_count()


def list_visible_gpus() -> list[str]:
    """Return the index or the UUID of each GPU that this process may use."""
    visible_devices = os.environ.get(_VISIBLE_DEVICES_VARIABLE)
    if visible_devices is None:
        with closing(Worker(_GpuCounter, use_fork_server=True)) as worker:
            return [str(index) for index in range(worker.call_method("count_gpus"))]
    gpu_ids = []
    for entry in map(str.strip, visible_devices.split(",")):
        if not entry or entry.startswith("-"):  # CUDA ignores the rest of the list.
            break
        gpu_ids.append(entry)
    return gpu_ids


def select_gpu(gpu_ids: Sequence[str], busy_gpu_ids: Iterable[str | None]) -> str | None:
    """Return the GPU with the fewest jobs, or None if there are not several to choose from.

    Args:
        gpu_ids: The visible GPUs.
        busy_gpu_ids: The GPU of each running job.
    """
    if len(gpu_ids) <= 1:
        return None
    job_counts = Counter(busy_gpu_ids)
    return min(gpu_ids, key=job_counts.__getitem__)


def create_on_gpu[T](factory: Callable[[], T], gpu_id: str | None) -> T:
    """Call `factory` in a new worker, and restrict that worker to the GPU, unless it is None."""
    target = factory()  # It comes first, because it installs the caller's variables.
    if gpu_id is not None:
        os.environ[_VISIBLE_DEVICES_VARIABLE] = gpu_id
    return target
