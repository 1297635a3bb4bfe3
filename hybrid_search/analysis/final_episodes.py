"""Runs a policy on the final episodes of finished runs, for the report's paired comparisons."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hybrid_search.analysis.playback import Playback, PlaybackEnv, get_function_wrappers
from hybrid_search.analysis.playback_jobs import run_playbacks
from hybrid_search.analysis.policy_sources import (
    LoadedFunction,
    TrainedPolicy,
    check_no_file_conflicts,
)
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.errors import HybridSearchError
from hybrid_search.rollouts.function_policy import PolicyFunction
from hybrid_search.rollouts.types import EpisodeResults
from hybrid_search.settings.env import FACTORY_PREFIX


def evaluate_on_final_episodes(
    source: str | PolicyFunction | None,
    run_paths: Sequence[Path],
    *,
    wrap_functions: bool = False,
    env_factory: EnvFactory | None = None,
) -> list[EpisodeResults]:
    """Return a policy's results on the final episodes of each run, in the order of their seeds.

    Args:
        source: A callable, a `module:function` reference, or None for each run's last policy.
        run_paths: The directories of finished runs. A function runs once for each env and seed.
        wrap_functions: Whether the function gets each run's `env.wrappers`.
        env_factory: The factory of the runs that were trained on one.

    Raises:
        HybridSearchError: If a policy or an env cannot be loaded, or an episode fails.
    """
    function = None if source is None else LoadedFunction(source)
    runs = [TrainedPolicy.load(path, best=False) for path in run_paths]
    check_no_file_conflicts([function, *runs] if function else runs)
    playbacks = {}
    run_keys = []
    for run in runs:
        has_factory = run.config["env"]["id"].startswith(FACTORY_PREFIX)
        env = PlaybackEnv.from_run(run, env_factory if has_factory else None)
        if function:
            wrappers = get_function_wrappers(function, run, wrap_functions=wrap_functions)
            env = env.with_values(wrappers=wrappers or [])
        playback = Playback(function or run, env, run.config["seed"], run.summary["final_episodes"])
        key = (playback.policy, env.key, playback.seed, playback.episode_count)
        playbacks[key] = playback
        run_keys.append(key)

    results = {}
    for key, result in zip(playbacks, run_playbacks(list(playbacks.values())), strict=True):
        if isinstance(result, HybridSearchError):
            raise result
        results[key] = EpisodeResults.allocate(len(result), 0)._replace(
            returns=np.array([episode.episode_return for episode in result]),
            lengths=np.array([episode.length for episode in result]),
            episode_infos=[episode.info for episode in result],
        )
    return [results[key] for key in run_keys]
