"""What a sweep needs to know about the command or the script that started it."""

from dataclasses import dataclass, field

from hydra.types import HydraContext
from omegaconf import DictConfig

from hybrid_search.sweep.execution.worker_environment import WorkerEnvironment


@dataclass(frozen=True)
class LaunchContext:
    """How a sweep was started.

    Attributes:
        config: The composed config. Its `hydra` node says how runs are launched.
        hydra_context: Hydra's config loader and callbacks.
        start_time: The `time.time` from which the sweep's timeout counts.
        worker_environment: The state of the calling process that local workers need.
        quiet: Whether to suppress the progress bar and the printed results.
    """

    config: DictConfig
    hydra_context: HydraContext
    start_time: float
    worker_environment: WorkerEnvironment = field(default_factory=WorkerEnvironment)
    quiet: bool = False
