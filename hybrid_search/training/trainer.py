"""The training loop that every algorithm shares."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch

from hybrid_search._utils.state import StateDict
from hybrid_search.envs.probe import REASON_STATE_LEAK
from hybrid_search.errors import ClusterError, DivergenceError
from hybrid_search.learners.warmup import precompile_kernels
from hybrid_search.rollouts.executors.dask.connection import ClusterConnection
from hybrid_search.runtime.step_budget import StepBudgetExhaustedError
from hybrid_search.settings.run import RunSettings
from hybrid_search.storage.metrics_log import MetricsRow, MetricsWriter
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.callbacks.base import Callback, CallbackList, TrainingState
from hybrid_search.training.callbacks.instances import NO_INSTANCES, CallbackInstances
from hybrid_search.training.callbacks.user import UserCallbacks
from hybrid_search.training.checkpointing import Checkpointer, Snapshot
from hybrid_search.training.components import create_components
from hybrid_search.training.evaluation import is_evaluation_due
from hybrid_search.training.inherited_scaling import adapt_inherited_scaling
from hybrid_search.training.rollback import RollbackPoint
from hybrid_search.training.run_envs import RunEnvs
from hybrid_search.training.signals import SignalHandler
from hybrid_search.training.step_counts import count_probe_steps
from hybrid_search.training.stopping import get_exhausted_budget


@contextmanager
def use_deterministic_torch() -> Iterator[None]:
    """Fix torch's summation order, which depends on its thread count and on cuDNN's algorithms."""
    cudnn = torch.backends.cudnn
    previous_thread_count = torch.get_num_threads()
    previous_deterministic = cudnn.deterministic
    previous_benchmark = cudnn.benchmark
    torch.set_num_threads(1)
    cudnn.deterministic = True
    cudnn.benchmark = False
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)
        cudnn.deterministic = previous_deterministic
        cudnn.benchmark = previous_benchmark


class Trainer:
    """Runs an algorithm's iterations, evaluates its policy, and saves metrics and checkpoints.

    Callbacks decide when training ends, and report its progress.

    Attributes:
        components: The algorithm and the other stateful objects of the run.
        state: The progress of the run, which callbacks receive.
        user_callbacks: The user's callbacks, whose state checkpoints include. The caller passes
            this object to `train`, among the built-in callbacks.
    """

    def __init__(
        self,
        settings: RunSettings,
        stored_settings: dict[str, Any],
        envs: RunEnvs,
        run_directory: RunDirectory,
        checkpoint: StateDict | None,
        cluster: ClusterConnection | None = None,
        user_callbacks: CallbackInstances = NO_INSTANCES,
    ) -> None:
        """Set up the algorithm and restore the checkpoint. Nothing is written.

        Args:
            settings: The run's settings, with secrets resolved.
            stored_settings: The same values with secrets unresolved, for checkpoints.
            envs: The run's envs.
            run_directory: Where the run is stored.
            checkpoint: The checkpoint to resume from, if any.
            cluster: The cluster that runs the envs, if any.
            user_callbacks: The callbacks of the settings, by name.
        """
        self._settings = settings
        self._run_directory = run_directory
        self._restored_metrics_size = checkpoint["metrics_size"] if checkpoint else 0
        self._callbacks = CallbackList([])
        self._last_checkpoint_seconds = 0.0
        self._recovery_snapshot: Snapshot | None = None
        self.components = create_components(settings, envs, checkpoint, cluster, stored_settings)
        self.components.context.prior_step_count += count_probe_steps(envs, settings.env)
        self.user_callbacks = UserCallbacks(user_callbacks, self.components)
        self._checkpointer = Checkpointer(
            self.components, run_directory, stored_settings, self.user_callbacks
        )
        self.state = TrainingState(seconds=self.components.cloning_seconds)
        try:
            self.user_callbacks.restore_initial_states()
            if checkpoint:
                self.state = self._checkpointer.restore_checkpoint(checkpoint)
        except BaseException:
            self.close()
            raise
        self.components.provenance.record_versions(self.state.env_steps)
        self.state.seed = settings.seed
        self.state.run_directory = run_directory.path
        self.state.get_policy = self.components.create_last_policy
        self.state.train_envs = self.user_callbacks.train_envs
        self.state.eval_envs = self.user_callbacks.eval_envs

    def train(self, callbacks: Sequence[Callback], signals: SignalHandler) -> None:
        """Train until a callback stops or pauses the run. After a stop, `state` has the reason.

        Args:
            callbacks: The callbacks, in the order in which each hook is called.
            signals: The active signal handler. A signal takes effect after the current iteration
                has been checkpointed.

        Raises:
            DivergenceError: If an observation, reward, loss or weight is not finite.
        """
        state = self.state
        self._callbacks = CallbackList(callbacks)
        restored_stop_reason = state.persistent_stop_reason
        self._callbacks.on_train_start(state)
        state.previous_metrics = []
        if state.stop_reason or state.is_pause_requested:
            # No iteration will run, so only a new persistent stop request needs a checkpoint.
            state.is_checkpoint_requested = state.persistent_stop_reason != restored_stop_reason
        if state.is_checkpoint_requested or not state.is_pause_requested:
            self._prepare_training()
        with signals.defer(), self._save_on_cluster_error():
            while not (state.stop_reason or state.is_pause_requested):
                self._train_one_iteration()
                if signals.pending or self._is_checkpoint_due():
                    state.is_interrupted = bool(signals.pending)
                    self.save_checkpoint()
                    if state.is_interrupted:
                        signals.deliver()
                        state.is_interrupted = False
            if state.is_checkpoint_requested:
                # The request came from `on_train_start` or `on_checkpoint`.
                self.save_checkpoint()
            self._callbacks.on_train_end(state)

    def save_checkpoint(self) -> None:
        """Save the checkpoint and the policies. Call this only between iterations."""
        snapshot = self._take_snapshot(deep_copy=False)
        if self.state.stop_reason:
            self._check_for_state_leak()
        self._write_snapshot(snapshot)

    def close(self) -> None:
        """Close the run's envs and worker processes."""
        with closing(self.user_callbacks):
            self.components.close()

    def _prepare_training(self) -> None:
        """Open the metrics file and compile the kernels, then start the training clock."""
        settings = self._settings
        components = self.components
        envs = components.envs
        components.provenance.record_nondeterminism(
            envs.train.nondeterminism_reason or envs.eval.nondeterminism_reason
        )
        self._metrics_writer = MetricsWriter(
            self._run_directory.metrics_path, self._restored_metrics_size
        )
        for executor in (components.context.executor, components.evaluator.executor):
            executor.warm_up(components.context.get_policy_params(components.params))
        precompile_kernels(
            settings.algo, settings.network, device=settings.device, use_kernel=settings.compile
        )
        self.state.start_clock()
        self._last_checkpoint_seconds = self.state.seconds

    def _train_one_iteration(self) -> None:
        """Run an iteration, pass its metrics to the callbacks, and append them to the file."""
        state = self.state
        try:
            metrics = self._run_iteration()
        except DivergenceError as error:
            self._metrics_writer.flush()
            iteration = self.components.context.counters.iteration
            raise DivergenceError(f"training stopped in iteration {iteration}: {error}.") from None
        state.iteration = metrics["iteration"]
        state.env_steps = metrics["env_steps"]
        state.seconds = metrics["seconds"]
        if "eval_return" in metrics:
            self._callbacks.on_evaluation(state, metrics)
        self._callbacks.on_iteration_end(state, metrics)
        self._metrics_writer.write(metrics)
        if self.components.context.cluster:
            self._recovery_snapshot = self._take_snapshot(deep_copy=True)

    def _run_iteration(self) -> MetricsRow:
        """Update the parameters once, evaluate them if that is due, and return the metrics."""
        stop = self._settings.stop
        components = self.components
        context = components.context
        counters = context.counters
        evaluator = components.evaluator
        previous_steps = counters.env_steps
        is_clone = components.is_clone_unevaluated
        untrained_return = components.evaluate_untrained_policy()

        if not is_clone:
            self._update_params()

        metrics: MetricsRow = {"iteration": counters.iteration, "env_steps": counters.env_steps}
        if untrained_return is not None:
            metrics["untrained_return"] = untrained_return
        metrics |= context.metrics.values
        metrics["seconds"] = self.state.read_clock()
        aggregator = components.info_aggregator
        if any(context.metrics.episode_infos):
            metrics |= aggregator.compute_metrics("train_info", context.metrics.episode_infos)

        is_scheduled = is_evaluation_due(
            self._settings.eval,
            evaluator.plan,
            stop,
            counters.iteration,
            previous_steps,
            counters.env_steps,
        )
        if is_scheduled or get_exhausted_budget(stop, metrics):
            metrics["eval_return"] = evaluator.evaluate(components.params)
            metrics |= aggregator.compute_metrics(
                "eval_info", evaluator.episode_infos, is_detailed=True
            )
            metrics["seconds"] = self.state.read_clock()
        return metrics

    def _update_params(self) -> None:
        """Run the algorithm for one iteration, and undo it if the step limit interrupts it.

        Raises:
            BudgetTooSmallError: If that is the run's first iteration.
        """
        components = self.components
        context = components.context
        counters = context.counters
        if self._settings.init_from and self._settings.adapt_inherited_stats:
            adapt_inherited_scaling(components)
        may_roll_back = context.step_budget.is_limited and counters.iteration > 0
        rollback_point = RollbackPoint(components) if may_roll_back else None
        context.begin_iteration(
            context.stop.compute_progress(counters.iteration, counters.env_steps)
        )
        components.operators.begin_iteration()
        try:
            params = components.algorithm.iterate(components.params)
        except StepBudgetExhaustedError:
            if rollback_point is None:
                context.step_budget.reject_first_iteration()
            rollback_point.restore_state()
            return
        components.operators.check_tracked_state()
        if not math.isfinite(params.sum()):
            raise DivergenceError("the weights are no longer finite. Lower the learning rate")
        components.params = params

    def _is_checkpoint_due(self) -> bool:
        state = self.state
        unsaved_seconds = state.seconds - self._last_checkpoint_seconds
        is_overdue = unsaved_seconds >= self._settings.checkpoint.every_seconds
        return is_overdue or state.is_checkpoint_requested

    @contextmanager
    def _save_on_cluster_error(self) -> Iterator[None]:
        """Save the last completed iteration if the cluster is lost.

        The loss occurs within an iteration, when the live state is inconsistent, so the checkpoint
        comes from the copy that was taken after the previous iteration.
        """
        try:
            yield
        except ClusterError:
            if self._recovery_snapshot:
                self.state.is_interrupted = True
                self._write_snapshot(self._recovery_snapshot)
            raise

    def _check_for_state_leak(self) -> None:
        """Probe the used envs for a state leak that needs many episodes or a good policy."""
        components = self.components
        if components.provenance.nondeterminism_reason:
            return
        executors = (components.context.executor, components.evaluator.executor)
        if any(executor.has_state_leak() for executor in executors):
            components.provenance.record_nondeterminism(REASON_STATE_LEAK)

    def _take_snapshot(self, *, deep_copy: bool) -> Snapshot:
        metrics_size = self._metrics_writer.flush()
        return self._checkpointer.take_snapshot(self.state, metrics_size, deep_copy=deep_copy)

    def _write_snapshot(self, snapshot: Snapshot) -> None:
        self._metrics_writer.flush(durable=True)
        self._checkpointer.write_snapshot(snapshot)
        self._last_checkpoint_seconds = self.state.read_clock()
        self.state.is_checkpoint_requested = False
        self._callbacks.on_checkpoint(self.state)
