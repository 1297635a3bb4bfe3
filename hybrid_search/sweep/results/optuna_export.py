"""Exports a sweep's trials to `study.db` or another Optuna storage, for Optuna's own tools.

Trials are exported as they start and end, so that a dashboard can follow a running sweep. If the
stored study is corrupt or disagrees with the run directories, it is written again.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import optuna
import sqlalchemy
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.storages import BaseStorage, RDBStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, create_trial

from hybrid_search._utils.retry import path_exists
from hybrid_search.analysis.objectives import Objective
from hybrid_search.errors import ConfigError, StorageError
from hybrid_search.storage.files import FORMAT_VERSION, check_format_version, translate_write_errors
from hybrid_search.storage.migrations import sweep_trials
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.results.store import quarantine_path
from hybrid_search.sweep.results.trial import Trial, TrialState
from hybrid_search.sweep.space.dimension import TrialParams

_METADATA_KEY = "hybrid_search"
"""The study's user attribute that holds the format version and the sweep's id."""


def preload_storage_modules() -> None:
    """Import what a database storage needs, so that this can overlap the workers' start-up."""
    RDBStorage("sqlite:///:memory:").engine.dispose()


def get_study_directions(objective: Objective) -> list[StudyDirection]:
    """Return Optuna's direction for each of a sweep's objectives."""
    return [StudyDirection[component.direction.upper()] for component in objective.components]


class StudyExporter:
    """Keeps a stored Optuna study equal to the sweep's trials.

    Args:
        plan: The sweep's plan, which names the storage and the study.

    Attributes:
        initial_params: By trial number, the parameters that the study had when it was opened, if
            they are a point of the search space.
        initial_pruned_numbers: The trials that the study then showed as stopped by a pruner, under
            the current constraints.

    Raises:
        ConfigError: If the storage cannot be opened, or the study belongs to another sweep.
        StorageError: If the storage cannot be written.
    """

    def __init__(self, plan: SweepPlan) -> None:
        self._plan = plan
        self._directions = get_study_directions(plan.objective)
        self._expected_trials: list[FrozenTrial] = []
        self.initial_params: dict[int, TrialParams] = {}
        self.initial_pruned_numbers: list[int] = []
        with self._translate_storage_errors():
            if plan.sweeper.storage:
                self._storage = _open_external_storage(plan.sweeper.storage)
            else:
                self._storage = _open_local_storage(plan.directory)
            self._study_id = self._find_or_create_study()
            trials = self._storage.get_all_trials(self._study_id, deepcopy=False)
            self._stored_trials = dict(enumerate(trials))
            self._read_initial_trials()
            if self._storage.get_study_directions(self._study_id) != self._directions:
                self._rewrite_study()

    def export_new_trial(self, number: int, params: TrialParams) -> None:
        """Export a trial as running. Trials must be exported in ascending order."""
        while len(self._expected_trials) < number:  # Optuna's trial numbers have no gaps.
            self._add_trial(create_trial(state=optuna.trial.TrialState.FAIL))
        optuna_params = self._plan.space.to_optuna(params)
        running_trial = create_trial(
            state=optuna.trial.TrialState.RUNNING,
            params=optuna_params.params,
            distributions=optuna_params.distributions,
        )
        self._add_trial(running_trial)

    def export_ended_trial(self, trial: Trial, intermediate_values: dict[int, float]) -> None:
        """Export a trial's result. Later calls for the same trial are ignored.

        Args:
            trial: A trial that was passed to `export_new_trial`.
            intermediate_values: Its value by seed index for a pruner, or by rung index.
        """
        running_trial = self._expected_trials[trial.number]
        if running_trial.state != optuna.trial.TrialState.RUNNING:
            return
        user_attrs: dict[str, object] = {"result": trial.summarize_runs()}
        if trial.state == TrialState.PAUSED:
            user_attrs["paused"] = True
        values = [
            score for score in (trial.mean_score, trial.mean_secondary_score) if score is not None
        ]
        ended_trial = create_trial(
            state=trial.state.to_optuna(),
            values=values if trial.state == TrialState.COMPLETE else None,
            params=running_trial.params,
            distributions=running_trial.distributions,
            intermediate_values=intermediate_values,
            user_attrs=user_attrs,
            constraints=trial.feasibility.violations,
        )
        ended_trial.number = trial.number
        self._expected_trials[trial.number] = ended_trial
        if not _has_same_result(self._stored_trials[trial.number], ended_trial):
            with self._translate_storage_errors():
                self._store_result(ended_trial)

    def remove_extra_trials(self) -> None:
        """Remove the stored trials that the sweep has not created."""
        if len(self._stored_trials) > len(self._expected_trials):
            with self._translate_storage_errors():
                self._rewrite_study()

    @contextmanager
    def _translate_storage_errors(self) -> Iterator[None]:
        """Raise a database error as a `StorageError` that names its root cause."""
        try:
            yield
        except (sqlalchemy.exc.SQLAlchemyError, StorageInternalError) as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise StorageError(
                f"cannot write the study of {self._plan.directory}: {str(cause).splitlines()[0]}. "
                "The runs are intact; fix the cause and rerun to continue."
            ) from None

    def _get_candidate_names(self) -> list[str]:
        """Return the names that the study may have, in order of preference."""
        sweeper = self._plan.sweeper
        if sweeper.study_name:
            return [sweeper.study_name]
        if not sweeper.storage:
            return ["sweep"]
        directory_name = self._plan.directory.absolute().name
        return [directory_name, f"{directory_name}-{self._plan.manifest.id}"]

    def _find_or_create_study(self) -> int:
        """Return the id of this sweep's study, creating it under the first unused name."""
        names = self._get_candidate_names()
        unused_names = []
        for name in names:
            try:
                study_id = self._storage.get_study_id_from_name(name)
            except KeyError:
                unused_names.append(name)
                continue
            metadata = self._storage.get_study_user_attrs(study_id).get(_METADATA_KEY)
            if metadata:
                check_format_version(metadata, self._plan.directory)
                sweep_id = sweep_trials.migrate_study_metadata(metadata)["id"]
                # The sweep's own database is not shared with other sweeps.
                if sweep_id == self._plan.manifest.id or not self._plan.sweeper.storage:
                    return study_id
            elif not self._storage.get_n_trials(study_id):
                self._write_metadata(study_id)
                return study_id
        if not unused_names:
            raise ConfigError(
                f"the study {names[-1]!r} contains the trials of another sweep. "
                "Choose a new hydra.sweeper.study_name."
            )
        study_id = self._storage.create_new_study(self._directions, unused_names[0])
        self._write_metadata(study_id)
        return study_id

    def _write_metadata(self, study_id: int) -> None:
        metadata = {"format_version": FORMAT_VERSION, "id": self._plan.manifest.id}
        self._storage.set_study_user_attr(study_id, _METADATA_KEY, metadata)

    def _read_initial_trials(self) -> None:
        """Fill in `initial_params` and `initial_pruned_numbers` from the stored trials."""
        metadata = self._storage.get_study_user_attrs(self._study_id)[_METADATA_KEY]
        constraint_names = set(map(str, self._plan.objective.constraints))
        for number, trial in self._stored_trials.items():
            params = self._plan.space.from_optuna(
                sweep_trials.migrate_study_params(trial.params, metadata["format_version"])
            )
            if params is None:
                continue
            self.initial_params[number] = params
            is_pruned = sweep_trials.was_stopped_by_pruner(trial.state.name, trial.user_attrs)
            if is_pruned and trial.constraints.keys() == constraint_names:
                self.initial_pruned_numbers.append(number)

    def _add_trial(self, trial: FrozenTrial) -> None:
        """Give `trial` the next number, and store it unless the study already has it."""
        trial.number = len(self._expected_trials)
        self._expected_trials.append(trial)
        stored_trial = self._stored_trials.get(trial.number)
        with self._translate_storage_errors():
            if stored_trial is None:
                try:
                    self._store_new_trial(trial)
                except ValueError:  # Optuna rejects choices that differ from the stored ones.
                    self._rewrite_study()
            elif stored_trial.params != trial.params:
                self._rewrite_study()

    def _store_new_trial(self, trial: FrozenTrial) -> None:
        self._storage.create_new_trial(self._study_id, trial)
        self._stored_trials[trial.number] = trial

    def _store_result(self, trial: FrozenTrial) -> None:
        storage = self._storage
        trial_id = storage.get_trial_id_from_study_id_trial_number(self._study_id, trial.number)
        try:
            for step, value in trial.intermediate_values.items():
                storage.set_trial_intermediate_value(trial_id, step, value)
            for name, value in trial.user_attrs.items():
                storage.set_trial_user_attr(trial_id, name, value)
            for name, value in trial.system_attrs.items():  # They hold the constraints.
                storage.set_trial_system_attr(trial_id, name, value)
            storage.set_trial_state_values(trial_id, trial.state, trial.values)
        except UpdateFinishedTrialError:
            self._rewrite_study()
        else:
            self._stored_trials[trial.number] = trial

    def _rewrite_study(self) -> None:
        """Delete the study and create it again, since Optuna cannot change a finished trial."""
        name = self._storage.get_study_name_from_id(self._study_id)
        user_attrs = self._storage.get_study_user_attrs(self._study_id)
        self._storage.delete_study(self._study_id)
        self._study_id = self._storage.create_new_study(self._directions, name)
        self._stored_trials = {}
        for key, value in user_attrs.items():
            self._storage.set_study_user_attr(self._study_id, key, value)
        self._write_metadata(self._study_id)
        for trial in self._expected_trials:
            self._store_new_trial(trial)


def _has_same_result(stored_trial: FrozenTrial, trial: FrozenTrial) -> bool:
    if stored_trial.state != trial.state or stored_trial.constraints != trial.constraints:
        return False
    if trial.state == optuna.trial.TrialState.COMPLETE and stored_trial.values != trial.values:
        return False
    return stored_trial.user_attrs.get("result") == trial.user_attrs["result"]


def _open_external_storage(url: str) -> BaseStorage:
    try:
        return optuna.storages.get_storage(url)
    except (sqlalchemy.exc.SQLAlchemyError, StorageInternalError, ImportError) as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise ConfigError(f"hydra.sweeper.storage cannot be opened: {cause}") from None


def _open_local_storage(sweep_directory: Path) -> BaseStorage:
    """Open the sweep's `study.db`, and create it if it is missing or corrupt."""
    database_path = sweep_directory / "study.db"
    if path_exists(database_path) and (corruption := _detect_corruption(database_path)):
        quarantine_path(sweep_directory, database_path, corruption)
    if not path_exists(database_path):
        # Creating the tables takes several transactions, so a kill could leave only some of them.
        partial_path = sweep_directory / ".study.db.partial"
        with translate_write_errors(database_path):
            for pattern in (f"{partial_path.name}*", "study.db-*"):
                for stale_path in list(sweep_directory.glob(pattern)):
                    stale_path.unlink()
            _open_sqlite(partial_path).engine.dispose()
            partial_path.replace(database_path)
    return _open_sqlite(database_path)


def _open_sqlite(path: Path) -> RDBStorage:
    url = sqlalchemy.URL.create("sqlite", database=str(path.absolute()))
    return RDBStorage(url.render_as_string())


def _detect_corruption(database_path: Path) -> str | None:
    """Return what is wrong with the content of an SQLite database, or None."""
    try:
        with closing(sqlite3.connect(database_path)) as connection:
            check_result = connection.execute("PRAGMA quick_check").fetchone()[0]
            table_count = connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
    except sqlite3.OperationalError:  # The database is locked, or the disk has failed.
        return None
    except sqlite3.DatabaseError as error:
        return str(error)
    return None if check_result == "ok" and table_count else "it is corrupt"
