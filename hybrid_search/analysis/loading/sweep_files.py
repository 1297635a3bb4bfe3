"""Reads the files in which a sweep records its trials."""

import csv
import io
import json
from pathlib import Path
from typing import Any, Literal

from hybrid_search.storage.files import read_bytes
from hybrid_search.storage.migrations.renames import migrate_key


def read_result_rows(sweep_path: Path) -> list[dict[str, str]]:
    """Return the rows of a sweep's `results.csv`, or no rows if it is missing or corrupt.

    The columns of swept settings are returned under the settings' current names.
    """
    try:
        text = read_bytes(sweep_path / "results.csv").decode()
        reader = csv.DictReader(io.StringIO(text, newline=""))
        reader.fieldnames = [migrate_key(column) for column in reader.fieldnames or ()]
        return list(reader)
    except OSError, UnicodeError, csv.Error:
        return []


def read_trial_entry(trial_path: Path, key: Literal["params", "offsets"]) -> dict[str, Any]:
    """Return an entry of a trial's `trial.json`. It is empty if the file is missing or corrupt."""
    try:
        return dict(json.loads(read_bytes(trial_path / "trial.json"))[key])
    except OSError, ValueError, KeyError, TypeError:
        return {}
