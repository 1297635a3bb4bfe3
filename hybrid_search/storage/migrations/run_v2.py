"""Converts the files of a run from format 2 to format 3, after `run_v1` where that is needed.

A format-2 checkpoint is flat. Its arrays are named `<kind>.<index>/<key>`, and a scalar is an array
with one element. The parts of a PPO learner are separate kinds, and each kind has its own indices.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from hybrid_search._utils.state import StateDict
from hybrid_search.storage.migrations import run_v1
from hybrid_search.storage.migrations.run_v1 import Arrays
from hybrid_search.storage.migrations.settings import (
    migrate_settings,
    rename_group_keys,
    warn_about_removed_settings,
)

_CONFIG_HEADER = b"# The settings of this folder's run, written by hybrid-search.\n"
_PPO_PHASE = 0
_GENETIC_PHASE = 3
_SAMPLER_KEYS = {
    "memory": "hidden_state",
    "lengths": "episode_lengths",
    "ages": "episode_lengths",
    "states": "env_states",
}
_POLICY_INPUT_KEYS = {
    "features": "features",
    "pixels": "pixels",
    "masks": "masks",
    "hidden_state": "memory",
}

type _Components = dict[str, Arrays]
"""A checkpoint's arrays by `<kind>.<index>`, and then by key."""


def is_generated_config(content: bytes, values: dict[str, Any]) -> bool:
    """Return whether a run of format 1 or 2 wrote the `config.yaml` with this content."""
    return content.startswith(_CONFIG_HEADER) or run_v1.is_generated_config(content, values)


def migrate_policy_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON values of a policy file of any format in format 3."""
    values = run_v1.migrate_policy_values(values)
    return values | {"network": rename_group_keys("network", values["network"])}


def _migrate_statistics(arrays: Arrays) -> StateDict:
    return arrays | {"count": arrays["count"].item()}


def _migrate_optimizer(arrays: Arrays) -> StateDict:
    moments = {key: array for key, array in arrays.items() if key != "steps"}
    return moments | {"step_count": arrays["steps"].item()}


def _migrate_history(arrays: Arrays) -> StateDict:
    return {
        "inputs": {new: arrays[old] for new, old in _POLICY_INPUT_KEYS.items()},
        "final_inputs": {new: arrays[f"cut_{old}"] for new, old in _POLICY_INPUT_KEYS.items()},
        "actions": arrays["actions"],
        "rewards": arrays["rewards"],
        "done_flags": arrays["outcomes"],
        "behaviour_log_prob": arrays["log_probability"],
        "is_filled": arrays["is_filled"].item(),
    }


class _LearnerState(dict[str, Any]):
    """A learner's state dict, which takes an optional part from a queue when it is first read.

    If only some of a run's learners have a part, the checkpoint does not say which ones. Learners
    are restored in the order of their creation, and each reads only the parts that it has.
    """

    def __init__(self, unassigned_parts: dict[str, deque[Any]]) -> None:
        self._unassigned_parts = unassigned_parts

    def __missing__(self, key: str) -> Any:
        if not self._unassigned_parts.get(key):
            raise KeyError(key)
        self[key] = self._unassigned_parts[key].popleft()
        return self[key]


def _list_components(components: _Components, kind: str) -> list[Arrays]:
    """Return the components of one kind, in the order of their creation."""
    count = sum(name.startswith(f"{kind}.") for name in components)
    return [components[f"{kind}.{index}"] for index in range(count)]


def _migrate_learners(components: _Components) -> StateDict:
    """Gather the parts of each PPO learner, and return the learners' states by name."""
    optimizers = _list_components(components, "learner")
    optional_parts = {
        "lr_scale": deque(part["factor"].item() for part in _list_components(components, "brake")),
        "reward_stats": deque(map(_migrate_statistics, _list_components(components, "rewards"))),
        "history": deque(map(_migrate_history, _list_components(components, "history"))),
    }
    common_keys = [key for key, parts in optional_parts.items() if len(parts) == len(optimizers)]
    learner_states = {}
    for index, optimizer in enumerate(optimizers):
        sampler = components[f"stream.{index}"]
        state = _LearnerState(optional_parts)
        state["optimizer"] = _migrate_optimizer(optimizer)
        state["collector"] = {
            "running_returns": components[f"collector.{index}"]["returns"],
            "sampler": {_SAMPLER_KEYS.get(key, key): array for key, array in sampler.items()},
        }
        for key in common_keys:
            state[key] = optional_parts[key].popleft()
        learner_states[f"learner.{index}"] = state
    return learner_states


def _migrate_strategy(arrays: Arrays) -> StateDict:
    if "steps" in arrays:
        return {"optimizer": _migrate_optimizer(arrays)}
    state: StateDict = {"std": arrays["deviations"]}
    if "velocity" in arrays:
        state["velocity"] = arrays["velocity"]
    if "paths" in arrays:
        state["step_size_path"], state["covariance_path"] = arrays["paths"]
        state["step_size"] = arrays["step_size"].item()
        state["generation"] = arrays["generation"].item()
    return state


def _migrate_population(arrays: Arrays) -> StateDict:
    return {
        "samples": arrays["samples"],
        "distribution_mean": arrays["centre"],
        "initial_sample_mean": arrays["mean"],
        "is_fitness_pending": arrays["is_open"].item(),
    }


def _migrate_novelty_search(arrays: Arrays, statistics: Arrays) -> StateDict:
    return {
        "actors": arrays["actors"],
        "descriptors": arrays["visits"],
        "ranking": arrays["ranking"],
        "entry_count": arrays["filled"].item(),
        "observation_stats": _migrate_statistics(statistics),
    }


def _migrate_operators(components: _Components, tracked_arrays: list[Arrays]) -> StateDict:
    """Return the state of `Operators`, given what a user's algorithm has passed to `track`."""
    state = _migrate_learners(components)
    state |= {f"tracked.{index}": arrays for index, arrays in enumerate(tracked_arrays)}
    for name, arrays in components.items():
        kind, _, index = name.partition(".")
        match kind:
            case "strategy":
                state[name] = _migrate_strategy(arrays)
            case "generation":
                state[f"population.{index}"] = _migrate_population(arrays)
            case "scouts":
                statistics = components[f"novelty.{index}"]
                state[f"novelty_search.{index}"] = _migrate_novelty_search(arrays, statistics)
    return state


def _migrate_adaptive_ppo(arrays: Arrays) -> StateDict:
    """Return adaptive PPO's state. A genetic search ends, and PPO continues from the incumbent."""
    scalars = {key: array.item() for key, array in arrays.items() if array.shape == (1,)}
    is_genetic_phase = scalars["stage"] == _GENETIC_PHASE
    count, total, square_total = arrays["gain_sums"].tolist()
    first_return = scalars["first_return"]
    return {
        "candidate": arrays["incumbent" if is_genetic_phase else "candidate"],
        "incumbent": arrays["incumbent"],
        "phase_state": {
            "phase": _PPO_PHASE if is_genetic_phase else scalars["stage"],
            "last_check_progress": scalars["checked_at"],
            "is_incumbent_protected": scalars["has_incumbent"],
        },
        "return_stats": {
            "first_return": None if math.isnan(first_return) else first_return,
            "improvement_count": int(count),
            "improvement_sum": total,
            "improvement_square_sum": square_total,
        },
    }


def _pop_algorithm_state(tracked_arrays: list[Arrays], algo: dict[str, Any]) -> StateDict:
    """Remove the arrays of adaptive PPO or PBT from the list, and return them as a state dict.

    The two are recognized by their settings and keys, because a subclass has another name.
    """
    for index, arrays in enumerate(tracked_arrays):
        if "roll_back" in algo and arrays.keys() >= {"candidate", "incumbent", "gain_sums"}:
            del tracked_arrays[index]
            return _migrate_adaptive_ppo(arrays)
        if "exploit_every" in algo and arrays.keys() == {"members", "factors", "leader"}:
            del tracked_arrays[index]
            return {
                "member_params": arrays["members"],
                "hyperparam_factors": arrays["factors"],
                "best_member": arrays["leader"].item(),
            }
    return {}


def _migrate_context(components: _Components, arrays: Arrays, values: dict[str, Any]) -> StateDict:
    state = {
        "counters": {
            "iteration": values["iteration"],
            "env_steps": values["env_steps"],
            "fitness_steps": values["scored_steps"],
        },
        "rng": {"numpy": values["random"], "torch": arrays["generator"]},
        "truncate_at": values["cut_at"],
    }
    if "observations.0" in components:
        state["observation_stats"] = _migrate_statistics(components["observations.0"])
    return state


def _migrate_evaluator(arrays: Arrays, values: dict[str, Any]) -> StateDict:
    state = {
        "eval_steps": values["steps"],
        "truncate_at": values["cut_at"],
        "smoothed_return": None,
        "best": None,
    }
    if values["best"]:
        (mean_return, best_smoothed_return), smoothed_return, env_steps = values["best"]
        state["smoothed_return"] = smoothed_return
        state["best"] = {
            "params": arrays["best/parameters"],
            "scaling": arrays.get("best/scaling"),
            "mean_return": mean_return,
            "smoothed_return": best_smoothed_return,
            "env_steps": env_steps,
        }
    return state


def migrate_checkpoint(
    arrays: Arrays,
    values: dict[str, Any],
    read_stored_config: Callable[[], dict[str, Any]],
    read_summary: Callable[[], dict[str, Any] | None],
) -> StateDict:
    """Convert a checkpoint of format 1 or 2 to the nested state dict of format 3.

    Args:
        arrays: The checkpoint file's arrays.
        values: The checkpoint file's JSON values.
        read_stored_config: Returns the run's `config.yaml` as it is stored. A format-1 checkpoint
            does not contain its settings.
        read_summary: Returns the run's summary, which holds a format-1 run's package versions.
    """
    algo = (values.get("settings") or read_stored_config())["algo"]
    if values["format_version"] == 1:
        arrays = run_v1.migrate_checkpoint_arrays(arrays, algo)
        values = run_v1.migrate_checkpoint_values(values, read_summary())
    warn_about_removed_settings(algo)

    grouped_arrays: _Components = defaultdict(dict)
    for name, array in arrays.items():
        component, _, key = name.partition("/")
        grouped_arrays[component][key] = array
    components = dict(grouped_arrays)
    tracked_arrays = _list_components(components, "algorithm")
    algorithm_state = _pop_algorithm_state(tracked_arrays, algo)

    module_state = None
    if values["module"]:
        constants = {name: array for name, array in arrays.items() if name.startswith("module/")}
        module_state = {"arrays": constants, "values": values["module"]}
    return {
        "params": arrays["centre"],
        "context": _migrate_context(components, arrays, values),
        "operators": _migrate_operators(components, tracked_arrays),
        "algorithm": algorithm_state,
        "evaluator": _migrate_evaluator(arrays, values["evaluation"]),
        "provenance": {
            "version_history": values["provenance"]["stretches"],
            "nondeterminism_reason": values["provenance"]["unrepeatable"],
        },
        "settings": values["settings"] and migrate_settings(values["settings"]),
        "seconds": values["seconds"],
        "metrics_size": values["metrics_size"],
        "info_names": values["info_names"],
        "stop_request": None,
        "observation_offset": arrays.get("origin"),
        "module": module_state,
        "start_params": arrays.get("start"),
        "init_from": values["init_from"],
    }
