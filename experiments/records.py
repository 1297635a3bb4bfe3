"""A CSV file that gains a row as each result arrives, so that an experiment can be resumed."""

import csv
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from hybrid_search._utils.resources import get_cpu_count

type Row = dict[str, object]


class ResultTable:
    """The results of one experiment, in the file `file_name` in this directory."""

    def __init__(self, file_name: str) -> None:
        self._path = Path(__file__).with_name(file_name)

    def find_rows(self, **column_values: object) -> list[dict[str, str]]:
        """Return the rows that have all of the given values."""
        if not self._path.exists():
            return []
        with self._path.open(newline="") as file:
            return [
                row
                for row in csv.DictReader(file)
                if all(row[column] == str(value) for column, value in column_values.items())
            ]

    def append_row(self, row: Row) -> None:
        """Append a row, after a header if the file is new."""
        with self._path.open("a", newline="") as file:
            writer = csv.DictWriter(file, row, lineterminator="\n")
            if not file.tell():
                writer.writeheader()
            writer.writerow(row)

    def run_missing(self, run_experiment: Callable[..., list[Row]], keys: Iterable[Row]) -> None:
        """Call `run_experiment(**key)`, on all cores, for each key that has no row yet."""
        with ProcessPoolExecutor(get_cpu_count()) as pool:
            key_by_future = {
                pool.submit(self._run_if_missing, run_experiment, key): key for key in keys
            }
            for future in as_completed(key_by_future):
                for row in future.result():
                    row_key = {column: row[column] for column in key_by_future[future]}
                    if not self.find_rows(**row_key):
                        self.append_row(row)
                    print(*row.values(), flush=True)

    def _run_if_missing(self, run_experiment: Callable[..., list[Row]], key: Row) -> list[Row]:
        # One run can add the rows of other keys, so the check happens when a worker is free.
        return [] if self.find_rows(**key) else run_experiment(**key)
