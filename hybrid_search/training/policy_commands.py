"""The commands that use a policy: `eval`, `play` and `export`.

Their argument `best` is True for `--best`, False for `--last`, and None without either flag.
"""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hybrid_search.analysis.playback import Playback
from hybrid_search.analysis.policy_sources import (
    LoadedPolicy,
    TrainedPolicy,
    load_policies,
    locate_policy_file,
)
from hybrid_search.analysis.tables import format_info, format_return
from hybrid_search.envs.info import average_episode_infos
from hybrid_search.errors import ConfigError, HybridSearchError
from hybrid_search.rollouts.function_episodes import Episode
from hybrid_search.storage.policy import read_policy
from hybrid_search.training.code_guard import enter_run_context
from hybrid_search.training.conditions import Cell, create_cells
from hybrid_search.training.robustness import Evaluation, select_seed, warn_about_changed_envs
from hybrid_search.training.summary_text import describe_policy, is_best_an_earlier_policy

_VIDEO_NAME_BY_FLAG = {None: "episode.mp4", True: "best-episode.mp4", False: "last-episode.mp4"}
_OVERRIDE_PATTERN = re.compile(r"[+~]*[\w.@-]+=.*|~[\w.]+", re.DOTALL)


def _split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate policies from overrides. An existing path is a policy even if it contains `=`."""
    sources: list[str] = []
    overrides: list[str] = []
    for argument in arguments:
        is_override = _OVERRIDE_PATTERN.fullmatch(argument) and not os.path.exists(argument)  # noqa: PTH110
        (overrides if is_override else sources).append(argument)
    if not sources:
        raise ConfigError("no policy was given. Add a run directory or module:function.")
    return sources, overrides


def run_eval_command(
    arguments: Sequence[str],
    *,
    best: bool | None,
    seed: int | None,
    wrap_functions: bool,
    episode_count: int,
    worker_count: int | None,
    baseline: str | None,
    metrics: Sequence[str],
    output_directory: Path | None,
) -> None:
    """Print the returns of the policies in the conditions that `arguments` list.

    Raises:
        HybridSearchError: If an argument is invalid or, after the output, if a cell has failed.
    """
    sources, overrides = _split_arguments(arguments)
    groups = load_policies([(None, source) for source in sources], best=best)
    evaluation = Evaluation(
        groups,
        overrides,
        seed=seed,
        wrap_functions=wrap_functions,
        baseline=baseline,
        output_directory=output_directory,
    )
    results = evaluation.run_cells(episode_count, worker_count)
    is_table = len(results) > 1 or bool(metrics)
    table = evaluation.create_table(results, metrics) if is_table or output_directory else None
    if isinstance(results[0], list) and not is_table:
        _print_cell(evaluation.cells[0], results[0])
    elif table is not None:
        from hybrid_search.analysis.robustness_table import format_table

        print(format_table(table, metrics, shutil.get_terminal_size().columns))
    for label, (policy, *_) in groups.items():
        if (is_table or not overrides) and _was_selected_on_seed(policy, evaluation.seed):
            subject = label if is_table else "The run"
            print(
                f"{subject} selected this policy on these seeds. "
                "Give --seed for an unbiased return."
            )
    if output_directory:
        print(f"wrote robustness.csv, robustness.png and episodes.csv to {output_directory}")
    failure_count = sum(isinstance(result, HybridSearchError) for result in results)
    if failure_count:
        raise HybridSearchError(f"{failure_count} of {len(results)} evaluations failed.")


def _print_cell(cell: Cell, episodes: Sequence[Episode]) -> None:
    returns = np.array([episode.episode_return for episode in episodes])
    print(
        f"return {format_return(returns.mean(), returns.std())} (mean ± standard deviation of "
        f"{len(returns)} episodes; lowest {format_return(returns.min())}, "
        f"highest {format_return(returns.max())})"
    )
    if any(episode.info for episode in episodes):
        print(format_info(average_episode_infos(episode.info for episode in episodes)))
    _print_policy(cell)


def _print_policy(cell: Cell) -> None:
    location = cell.policy.location if isinstance(cell.policy, TrainedPolicy) else None
    print(f"policy: {describe_policy(location) if location else cell.label}")


def _was_selected_on_seed(policy: LoadedPolicy, seed: int) -> bool:
    """Return whether a run preferred this policy to its last one on the episodes of `seed`."""
    if not (isinstance(policy, TrainedPolicy) and policy.location and policy.summary):
        return False
    is_selected = policy.location.is_best and is_best_an_earlier_policy(policy.summary)
    return is_selected and policy.config["seed"] == seed


def run_play_command(
    arguments: Sequence[str],
    *,
    best: bool | None,
    seed: int | None,
    wrap_functions: bool,
    video_path: Path | None,
) -> None:
    """Record one episode of a run's policy, or of a function, which may use a run's env."""
    from hybrid_search.analysis.video import record_playback

    sources, overrides = _split_arguments(arguments)
    groups = load_policies([(None, source) for source in sources], best=best)
    cells = create_cells(groups, overrides, wrap_functions=wrap_functions)
    function_cells = [cell for cell in cells if not isinstance(cell.policy, TrainedPolicy)]
    cell, *other_cells = function_cells or cells
    if other_cells:
        raise ConfigError(
            f"play records one policy in one env, and {' '.join(arguments)} gives "
            f"{1 + len(other_cells)}. Give one run or function, and one value for each override."
        )
    if not overrides:
        warn_about_changed_envs(groups)
    video_path = video_path or (cell.run_path or Path()) / _VIDEO_NAME_BY_FLAG[best]
    playback = Playback(cell.policy, cell.env, select_seed(groups) if seed is None else seed)
    print(f"return {format_return(record_playback(playback, video_path))}: {video_path}")
    _print_policy(cell)


def run_export_command(path: Path, *, best: bool | None, model_path: Path) -> None:
    """Write the policy at `path` as an ONNX model, and print the wrappers that the model needs."""
    if model_path.suffix != ".onnx":
        raise ConfigError(f"{model_path} must end in .onnx.")
    location = locate_policy_file(path, best=best)
    absolute_model_path = model_path.absolute()
    with enter_run_context(location.directory):
        policy = read_policy(location)

        from hybrid_search.analysis.export import export_onnx

        export_onnx(policy, absolute_model_path)
    print(f"wrote {model_path}; onnxruntime reproduces the policy's actions")
    print(f"policy: {describe_policy(location)}")
    if policy.wrappers:
        wrapper_names = ", ".join(wrapper["name"] for wrapper in policy.wrappers)
        print(
            f"The model needs its env wrapped in {wrapper_names}. It does not contain the "
            "wrappers, and lists them in its metadata as env_wrappers."
        )
