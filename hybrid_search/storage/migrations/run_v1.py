"""Converts the files of a run from format 1 to format 2. `run_v2` continues from there."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

type Arrays = dict[str, np.ndarray]

_INFRASTRUCTURE_ERRORS = ("a worker process died", "BrokenPipeError", "UncompletedJobError")


def is_generated_config(content: bytes, values: dict[str, Any]) -> bool:
    """Return whether a `config.yaml` is exactly what format 1, which had no header, wrote."""
    return content == yaml.safe_dump(values, sort_keys=False).encode()


def _name_normalizers(arrays: Arrays, algo: dict[str, Any]) -> dict[str, str]:
    """Map each `normalizer.N` to its format-2 name, which says what it normalizes."""
    components = {name.partition("/")[0] for name in arrays}
    possible_names = (f"normalizer.{index}" for index in range(len(components)))
    normalizers = [name for name in possible_names if name in components]
    new_names = {}
    if algo["normalize_observations"]:
        new_names[normalizers.pop(0)] = "observations.0"
    # Reward statistics have size 1. If observations do too, the stable sort keeps the order of
    # creation, in which learners came before novelty searches.
    normalizers.sort(key=lambda name: arrays[f"{name}/scaling"].shape[1])
    novelty_count = sum(component.startswith("scouts.") for component in components)
    reward_count = len(normalizers) - novelty_count
    for index, name in enumerate(normalizers[:reward_count]):
        new_names[name] = f"rewards.{index}"
    for index, name in enumerate(normalizers[reward_count:]):
        new_names[name] = f"novelty.{index}"
    return new_names


def _finish_race(arrays: Arrays) -> Arrays:
    """Return the arrays that end a race of adaptive PPO, so that its best learner continues."""
    params = arrays["centre"]
    leader = arrays.get("algorithm.1/leader")
    if leader is None or not arrays["algorithm.1/finished"][0]:
        return {}
    if not np.array_equal(params, leader):
        return {}
    return {"algorithm.0/candidate": params, "algorithm.0/incumbent": params}


def migrate_checkpoint_arrays(arrays: Arrays, algo: dict[str, Any]) -> Arrays:
    """Return a format-1 checkpoint's arrays under format 2's names.

    Args:
        arrays: The stored arrays, named `<component>.<index>/<key>`.
        algo: The `algo` group of the run's stored settings.
    """
    normalizer_names = _name_normalizers(arrays, algo)
    migrated: Arrays = {}
    for name, array in arrays.items():
        component, separator, key = name.partition("/")
        kind, _, index = component.partition(".")
        if kind == "refiner":
            kind = "collector" if key in ("returns", "variances") else "learner"
            component = f"{kind}.{index}"
        elif kind == "recombiner":
            component = f"strategy.{index}"
        elif kind == "normalizer":
            component = normalizer_names[component]
        elif kind == "stream" and key == "observations":
            key = "features"
            migrated[f"{component}/pixels"] = array[:, :0]
            migrated[f"{component}/memory"] = array[:, :0]
        migrated[f"{component}{separator}{key}"] = array
    if algo["name"] == "adaptive_ppo":
        migrated |= _finish_race(arrays)
    return migrated


def _create_version_history(summary: dict[str, Any] | None) -> list[dict[str, Any]]:
    return [{"from_env_steps": 0, "versions": (summary or {}).get("versions", {})}]


def migrate_checkpoint_values(
    values: dict[str, Any], summary: dict[str, Any] | None
) -> dict[str, Any]:
    """Return a format-1 checkpoint's JSON values with the keys that format 2 added."""
    return values | {
        "settings": None,
        "scored_steps": 0,
        "cut_at": None,
        "module": None,
        "init_from": None,
        "info_names": [],
        "evaluation": {"steps": values["eval_steps"], "cut_at": None, "best": None},
        "provenance": {"stretches": _create_version_history(summary), "unrepeatable": None},
    }


def migrate_policy_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return a policy file's JSON values with the keys that format 2 added.

    Format 1 stored only the last policy, so that policy is also marked as the best one.
    """
    if values["format_version"] > 1:
        return values
    network = {key: values[key] for key in ("hidden", "activation", "squash")}
    network |= {"tied_layers": 0, "init": "orthogonal", "initial_std": 1.0}
    return values | {"network": network, "masked": False, "module": None}


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return a summary with the keys that format 2 added. The last policy counts as the best."""
    if summary["format_version"] > 1:
        return summary
    return summary | {
        "best_return": summary["final_return"],
        "best_return_std": summary["final_return_std"],
        "best_env_steps": summary["env_steps"],
        "best_is_clearly_better": False,
        "episodes_cut_at": None,
        "repeatable": None,
        "final_steps": 0,
        "info": {},
        "init_from": None,
        "stretches": _create_version_history(summary),
    }


def migrate_failure(report: str) -> str | None:
    """Return None for the infrastructure errors that format 1 recorded as a run's failure."""
    return None if report.startswith(_INFRASTRUCTURE_ERRORS) else report


@lru_cache(maxsize=64)
def _is_format_1_manifest(path: Path, modification_time: int) -> bool:
    """Return whether the sweep began in format 1. `modification_time` invalidates the cache."""
    manifest = json.loads(path.read_bytes())
    if manifest["format_version"] == 2:
        return manifest.get("backdates", True)
    return manifest.get("source_format_version", manifest["format_version"]) == 1


def _is_in_format_1_sweep(run_path: Path) -> bool:
    """Return whether a run, or its archived result, belongs to a sweep that began in format 1."""
    if run_path.parent.name == "earlier":
        run_path = run_path.parent.parent
    if not run_path.parent.name.startswith("trial-"):
        return False
    sweep_path = run_path.parent.parent
    if sweep_path.name == "holdout" and not (sweep_path / "sweep.json").exists():
        sweep_path = sweep_path.parent
    manifest_path = sweep_path.absolute() / "sweep.json"
    try:
        return _is_format_1_manifest(manifest_path, manifest_path.stat().st_mtime_ns)
    except OSError, ValueError, KeyError, TypeError:
        return False  # The code that loads the sweep reports a missing or corrupt manifest.


def migrate_metrics(rows: list[dict[str, Any]], run_path: Path) -> list[dict[str, Any]]:
    """Use the first evaluation as `untrained_return` where format 1's scoring applies.

    Format 1 did not evaluate the untrained policy. Runs that are added to a format-1 sweep get the
    same treatment, so that all of its trials stay comparable.

    Args:
        rows: The run's metrics, which are changed in place.
        run_path: The run directory.
    """
    if not rows or rows[0]["iteration"] != 1 or "eval_return" not in rows[0]:
        return rows
    first_row = rows[0]
    if "untrained_return" not in first_row or _is_in_format_1_sweep(run_path):
        first_row["untrained_return"] = first_row["eval_return"]
    return rows
