"""Selects the executor for a run, and runs final evaluations on it."""

import numpy as np

from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.networks.module_spec import ModuleSpec
from hybrid_search.rollouts.episode_seeds import sample_final_seeds
from hybrid_search.rollouts.executors.base import RolloutExecutor
from hybrid_search.rollouts.executors.dask.connection import ClusterConnection
from hybrid_search.rollouts.executors.dask.executor import DaskExecutor
from hybrid_search.rollouts.executors.local import LocalExecutor
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.types import EpisodeResults


def create_executor(
    descriptor: EnvDescriptor,
    worker_count: int | None,
    *,
    is_evaluation: bool = False,
    cluster: ClusterConnection | None = None,
    module_spec: ModuleSpec | None = None,
) -> RolloutExecutor:
    """Create an executor on the cluster if there is one, and otherwise on this machine.

    A nondeterministic env is evaluated on a single instance, and therefore always on this machine.

    Args:
        descriptor: The env.
        worker_count: The number of local processes or threads, or None to choose automatically.
        is_evaluation: Whether the executor evaluates policies, as opposed to training them.
        cluster: The connection to a Dask cluster, or None.
        module_spec: The user's network module, whose code a cluster's workers need, or None.

    Returns:
        The executor, which the caller must close.
    """
    needs_single_instance = is_evaluation and descriptor.nondeterminism_reason
    if cluster is None or needs_single_instance:
        return LocalExecutor(descriptor, worker_count, is_evaluation=is_evaluation)
    module_class = module_spec.module_class if module_spec else None
    return DaskExecutor(descriptor, cluster, is_evaluation=is_evaluation, module_class=module_class)


def run_final_episodes(
    executor: RolloutExecutor,
    policy: PolicyParams,
    seed: int,
    episode_count: int,
    *,
    sequential: bool,
) -> EpisodeResults:
    """Evaluate a policy on new env instances, with seeds from the final evaluation's range.

    New instances ensure that every policy sees the same data, even on an env with a state leak.

    Args:
        executor: An executor for evaluation.
        policy: The policy. Only its first member is evaluated.
        seed: The seed from which the episodes' seeds are derived.
        episode_count: The minimum number of episodes. A vector env may round it up.
        sequential: Whether to run all episodes in one process.

    Returns:
        The results of the episodes.
    """
    seeds = sample_final_seeds(seed, executor.descriptor.round_up_episode_count(episode_count))
    executor.recreate_envs(sequential=sequential)
    members = np.zeros(len(seeds), np.int64)
    return executor.run_episodes(policy, members, seeds)
