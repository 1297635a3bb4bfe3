"""Run, sweep and compare PPO, evolution strategies and their hybrids."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybrid_search.algorithms.base import Algorithm
    from hybrid_search.algorithms.registry import register
    from hybrid_search.analysis.loading.results import load_curves, load_results
    from hybrid_search.analysis.report.writer import write_report
    from hybrid_search.api import Result, SweepResult, multirun, train, tune
    from hybrid_search.compiled_env import CompiledEnv
    from hybrid_search.errors import HybridSearchError
    from hybrid_search.storage.policy import Policy, load_policy
    from hybrid_search.training.callbacks.base import Callback, TrainingState
    from hybrid_search.training.robustness import evaluate

__all__ = [
    "Algorithm",
    "Callback",
    "CompiledEnv",
    "HybridSearchError",
    "Policy",
    "Result",
    "SweepResult",
    "TrainingState",
    "evaluate",
    "load_curves",
    "load_policy",
    "load_results",
    "multirun",
    "register",
    "train",
    "tune",
    "write_report",
]

# Each name is imported on first use, because every worker process imports this package and most
# need none of them.
_MODULE_BY_NAME = {
    "Algorithm": "algorithms.base",
    "Callback": "training.callbacks.base",
    "CompiledEnv": "compiled_env",
    "HybridSearchError": "errors",
    "Policy": "storage.policy",
    "Result": "api",
    "SweepResult": "api",
    "TrainingState": "training.callbacks.base",
    "evaluate": "training.robustness",
    "load_curves": "analysis.loading.results",
    "load_policy": "storage.policy",
    "load_results": "analysis.loading.results",
    "multirun": "api",
    "register": "algorithms.registry",
    "train": "api",
    "tune": "api",
    "write_report": "analysis.report.writer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}")
    return getattr(module, name)
