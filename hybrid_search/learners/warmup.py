"""Compiles the learners' kernels before training, so that a run's clock measures training alone.

This module does not import torch, so compilation can overlap with that import.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from hybrid_search._kernels.cache import is_cached
from hybrid_search._kernels.gae import precompile_gae_kernels
from hybrid_search._kernels.ppo_mlp.epochs import precompile_mlp_kernels, run_ppo_epochs
from hybrid_search._kernels.sac_mlp.updates import precompile_sac_kernel, run_sac_updates
from hybrid_search._utils.processes import Worker
from hybrid_search._utils.resources import get_cpu_count
from hybrid_search.settings.algo import AlgoSettings
from hybrid_search.settings.network import NetworkSettings


class _UpdateKernel(NamedTuple):
    """The compiled update of one learner, and the function that compiles it."""

    dispatcher: Callable
    precompile: Callable[[], None]


_UPDATE_KERNELS = {
    "ppo": _UpdateKernel(run_ppo_epochs, precompile_mlp_kernels),
    "sac": _UpdateKernel(run_sac_updates, precompile_sac_kernel),
}


def _find_update_kernel(
    algo: AlgoSettings, network: NetworkSettings, *, device: str, use_kernel: bool
) -> str | None:
    """Return the key in `_UPDATE_KERNELS` of the kernel that a run calls, if it calls one."""
    if not (use_kernel and network.is_mlp and device == "cpu"):
        return None
    if algo.needs_std_layer:
        return "sac"
    return "ppo" if algo.needs_critic else None


def precompile_kernels(
    algo: AlgoSettings, network: NetworkSettings, *, device: str, use_kernel: bool
) -> None:
    """Compile the kernels that a run's learners will call, or load them from the cache.

    Args:
        algo: The algorithm's settings. An algorithm without a learner needs no kernels.
        network: The network's settings.
        device: The `device` setting.
        use_kernel: The `compile` setting.
    """
    if name := _find_update_kernel(algo, network, device=device, use_kernel=use_kernel):
        _UPDATE_KERNELS[name].precompile()
    if algo.takes_gradients():
        precompile_gae_kernels()


class _KernelCompiler:
    """The object that the background worker process serves."""

    def fill_cache(self, kernel_name: str) -> None:
        _UPDATE_KERNELS[kernel_name].precompile()
        precompile_gae_kernels()


@contextmanager
def precompile_in_background(
    algo: AlgoSettings,
    network: NetworkSettings,
    *,
    device: str,
    use_kernel: bool,
    worker_count: int | None,
) -> Iterator[None]:
    """Fill the kernel cache in another process while the body of the `with` block runs.

    No process is started if the kernels are cached or not needed, or if the run has only one core.

    Args:
        algo: The algorithm's settings.
        network: The network's settings.
        device: The `device` setting.
        use_kernel: The `compile` setting.
        worker_count: The cores that the run may use, or None for all.
    """
    name = _find_update_kernel(algo, network, device=device, use_kernel=use_kernel)
    has_spare_core = (worker_count or get_cpu_count()) > 1
    if not name or not has_spare_core or is_cached(_UPDATE_KERNELS[name].dispatcher):
        yield
        return
    with closing(Worker(_KernelCompiler)) as worker:
        worker.send_request("fill_cache", name)
        yield
