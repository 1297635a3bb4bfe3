"""Runs many playbacks on all cores, with the results that one process would give.

A trained policy's episodes depend only on their seeds. A function may also keep state that no
`reset` clears, or have a generator of its own. Its jobs therefore overlap by one episode, and this
process repeats the first. If any two results of an episode differ, this process runs them all.
"""

import itertools
import logging
import math
import pickle
import traceback
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
from tqdm import tqdm

from hybrid_search._utils.imports import is_installed
from hybrid_search._utils.processes import Worker, close_workers, wait_for_ready
from hybrid_search._utils.resources import get_cpu_count
from hybrid_search._utils.working_directory import enter_working_directory
from hybrid_search.analysis.playback import (
    Playback,
    PlaybackEnv,
    run_trained_policy,
)
from hybrid_search.analysis.policy_sources import (
    LoadedFunction,
    TrainedPolicy,
)
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.errors import (
    ConfigError,
    HybridSearchError,
    InfrastructureError,
    convert_exit_to_error,
    format_error,
)
from hybrid_search.rollouts.episode_seeds import sample_final_seeds
from hybrid_search.rollouts.function_episodes import Episode, iter_function_episodes
from hybrid_search.rollouts.runners.factory import create_runner

logger = logging.getLogger(__name__)

type PlaybackResult = list[Episode] | HybridSearchError
"""All episodes of a playback, or the error of the first one that failed."""

_JOBS_PER_WORKER = 2
_MIN_EPISODES_PER_JOB = 4
_PROGRESS_OPTIONS: dict[str, Any] = {"desc": "eval", "disable": None, "delay": 2, "leave": False}
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class _Segment(NamedTuple):
    """Consecutive episodes of the playback with the index `playback_index`."""

    playback_index: int
    playback: Playback
    descriptor: EnvDescriptor
    episodes: range


class _Record(NamedTuple):
    playback_index: int
    episode_index: int
    outcome: Episode | HybridSearchError


type _Job = list[_Segment]


def run_playbacks(
    playbacks: Sequence[Playback], worker_count: int | None = None
) -> list[PlaybackResult]:
    """Run the episodes of each playback. One that fails does not affect the others.

    Args:
        playbacks: The policies and their envs.
        worker_count: The number of processes, or None for one on each core.

    Returns:
        One result for each playback.

    Raises:
        ConfigError: If the settings of an env are invalid. No episode has run by then.
    """
    worker_count = worker_count or get_cpu_count()
    descriptors = _probe_envs(playback.env for playback in playbacks)
    records: list[_Record] = []
    # A function's playbacks form one sequence, because its state may carry over between them.
    sequences: dict[object, _Job] = defaultdict(list)
    for index, playback in enumerate(playbacks):
        descriptor = descriptors[playback.env.key]
        if isinstance(descriptor, HybridSearchError):
            records.append(_Record(index, 0, descriptor))
            continue
        episodes = range(descriptor.round_up_episode_count(playback.episode_count))
        key = playback.policy if isinstance(playback.policy, LoadedFunction) else index
        sequences[key].append(_Segment(index, playback, descriptor, episodes))

    jobs_by_key = {key: _split_into_jobs(job, worker_count) for key, job in sequences.items()}
    all_jobs = list(itertools.chain(*jobs_by_key.values()))
    with closing(_JobPool(all_jobs, worker_count)) as pool:
        pool.run_jobs()
    replies = iter(pool.replies)
    for key, sequence in tqdm(sequences.items(), unit="job", **_PROGRESS_OPTIONS):
        sequence_replies = list(itertools.islice(replies, len(jobs_by_key[key])))
        records += _complete_sequence(sequence, sequence_replies, worker_count)
    return _collect_results(records, len(playbacks))


def _probe_envs(envs: Iterable[PlaybackEnv]) -> dict[tuple, EnvDescriptor | HybridSearchError]:
    descriptors: dict[tuple, EnvDescriptor | HybridSearchError] = {}
    for key, env in {env.key: env for env in envs}.items():
        try:
            descriptors[key] = env.probe()
        except ConfigError:
            raise
        except Exception as error:
            descriptors[key] = _convert_error(error)
    return descriptors


def _convert_error(error: Exception) -> HybridSearchError:
    """Return a picklable error whose message names the innermost line of the user's code."""
    if isinstance(error, HybridSearchError):
        return error
    message = format_error(error)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if not (is_installed(path) or path.is_relative_to(_PACKAGE_DIRECTORY)):
            message += f" ({path.name}, line {frame.lineno}, in {frame.name})"
            break
    converted_error = HybridSearchError(message)
    converted_error.__cause__ = error
    return converted_error


def _split_into_jobs(sequence: _Job, worker_count: int) -> list[_Job]:
    """Return the workers' jobs for a sequence, or none if it must run in this process."""
    working_directories = {segment.playback.env.working_directory for segment in sequence}
    # A vector env has its own parallelism, and a nondeterministic one may share a simulator.
    is_local = any(
        segment.descriptor.backend == "vector" or segment.descriptor.nondeterminism_reason
        for segment in sequence
    )
    if is_local or len(working_directories) > 1:
        return []
    if isinstance(sequence[0].playback.policy, TrainedPolicy):
        return [sequence]

    total_count = sum(len(segment.episodes) for segment in sequence)
    job_size = math.ceil(total_count / (_JOBS_PER_WORKER * worker_count))
    job_size = max(job_size, _MIN_EPISODES_PER_JOB)
    shards = [
        segment._replace(episodes=segment.episodes[start : start + job_size])
        for segment in sequence
        for start in segment.episodes[::job_size]
    ]
    overlapping_jobs = [
        [shard, next_shard._replace(episodes=next_shard.episodes[:1])]
        for shard, next_shard in itertools.pairwise(shards)
    ]
    return [*overlapping_jobs, [shards[-1]]]


def _iter_records(job: _Job, worker_count: int) -> Generator[_Record]:
    """Run a job's episodes in this process. An error ends its segment."""
    for segment in job:
        episode_index = segment.episodes.start
        try:
            for episode in _iter_episodes(segment, worker_count):
                yield _Record(segment.playback_index, episode_index, episode)
                episode_index += 1
        except Exception as error:
            yield _Record(segment.playback_index, episode_index, _convert_error(error))


def _iter_episodes(segment: _Segment, worker_count: int) -> Generator[Episode]:
    _, playback, descriptor, episodes = segment
    policy = playback.policy
    if isinstance(policy, TrainedPolicy):
        yield from run_trained_policy(playback, descriptor, worker_count)
        return
    seeds = sample_final_seeds(playback.seed, episodes.stop)[episodes.start :]
    with enter_working_directory(playback.env.working_directory), convert_exit_to_error():
        yield from iter_function_episodes(
            policy.function, policy.name, descriptor, seeds, playback.env.truncate_at
        )


class _JobRunner:
    """The object in a worker process."""

    def run_job(
        self, pickled_job: bytes, working_directory: Path | None, worker_count: int
    ) -> list[_Record] | None:
        """Return the job's records, or None if this process cannot reproduce its policy or env."""
        with enter_working_directory(working_directory):
            try:
                job: _Job = pickle.loads(pickled_job)
                is_trained = isinstance(job[0].playback.policy, TrainedPolicy)
                if is_trained and not _is_env_consistent(job[0].descriptor):
                    return None
            except Exception:
                return None
        return list(_iter_records(job, worker_count))


def _is_env_consistent(descriptor: EnvDescriptor) -> bool:
    with closing(create_runner(descriptor, 1, step_counter=StepCounter())) as runner:
        return runner.is_env_consistent()


class _JobPool:
    """Runs jobs in worker processes, and replaces a worker that dies.

    Attributes:
        replies: The records of each job, or None for a job that no worker has run.
    """

    def __init__(self, jobs: Sequence[_Job], worker_count: int) -> None:
        self.replies: list[list[_Record] | None] = [None] * len(jobs)
        self._queue = deque(enumerate(jobs))
        self._worker_count = worker_count
        self._process_count = min(worker_count, len(jobs))
        self._idle_workers: list[Worker] = []
        self._running_jobs: dict[Worker, tuple[int, _Job]] = {}

    def run_jobs(self) -> None:
        """Fill `replies`, unless only one process would have work."""
        if self._process_count <= 1:
            return
        with tqdm(total=len(self.replies), unit="job", **_PROGRESS_OPTIONS) as progress_bar:
            while self._queue or self._running_jobs:
                if self._queue and len(self._running_jobs) < self._process_count:
                    self._submit_job(*self._queue.popleft())
                    continue
                for worker in wait_for_ready(self._running_jobs):
                    self._receive_reply(worker)
                    progress_bar.update()

    def _submit_job(self, index: int, job: _Job) -> None:
        try:
            pickled_job = cloudpickle.dumps(job)
        except Exception:  # A user's object may raise anything when it is pickled.
            return
        # All workers start together, since a large request blocks until its worker has started.
        while len(self._idle_workers) + len(self._running_jobs) < self._process_count:
            self._idle_workers.append(Worker(_JobRunner))
        worker = self._idle_workers.pop()
        self._running_jobs[worker] = (index, job)
        working_directory = job[0].playback.env.working_directory
        cpu_count = self._worker_count // self._process_count
        worker.send_request("run_job", pickled_job, working_directory, cpu_count)

    def _receive_reply(self, worker: Worker) -> None:
        index, job = self._running_jobs[worker]
        try:
            self.replies[index] = worker.receive_reply()
        except InfrastructureError as error:
            if len(job) > 1:  # The overlap may belong to another playback, which is at fault.
                self._queue.append((index, job[:1]))
            self.replies[index] = [_Record(job[0].playback_index, job[0].episodes.start, error)]
        del self._running_jobs[worker]
        if worker.is_alive:
            self._idle_workers.append(worker)

    def close(self) -> None:
        """End all workers."""
        close_workers([*self._idle_workers, *self._running_jobs])


def _complete_sequence(
    sequence: _Job, replies: Sequence[list[_Record] | None], worker_count: int
) -> list[_Record]:
    """Return the workers' records if they are valid, and otherwise run the sequence here."""
    with closing(_iter_records(sequence, worker_count)) as local_records:
        if not replies or None in replies:
            return list(local_records)
        records = [record for reply in replies for record in reply or ()]
        policy = sequence[0].playback.policy
        # A function that has ended a worker must not end this process too.
        has_crashed = any(isinstance(record.outcome, InfrastructureError) for record in records)
        if isinstance(policy, TrainedPolicy) or has_crashed:
            return records
        first_record = next(local_records)
        if _are_records_consistent([first_record, *records]):
            return records
        logger.warning(
            f"One core runs {policy.name}, because its actions depend on earlier episodes or on "
            "the process. If it keeps state or a generator, give it a reset() method."
        )
        return [first_record, *local_records]


def _are_records_consistent(records: Iterable[_Record]) -> bool:
    episodes: dict[tuple[int, int], Episode | None] = {}
    for playback_index, episode_index, outcome in records:
        episode = outcome if isinstance(outcome, Episode) else None
        if episodes.setdefault((playback_index, episode_index), episode) != episode:
            return False
    return True


def _collect_results(records: Iterable[_Record], playback_count: int) -> list[PlaybackResult]:
    outcomes: list[dict] = [{} for _ in range(playback_count)]
    for playback_index, episode_index, outcome in records:
        if not isinstance(outcomes[playback_index].get(episode_index), HybridSearchError):
            outcomes[playback_index][episode_index] = outcome
    results: list[PlaybackResult] = []
    for outcomes_by_index in outcomes:
        ordered = [outcomes_by_index[index] for index in sorted(outcomes_by_index)]
        errors = [outcome for outcome in ordered if isinstance(outcome, HybridSearchError)]
        results.append(errors[0] if errors else ordered)
    return results
