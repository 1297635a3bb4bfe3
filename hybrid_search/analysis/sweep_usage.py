"""Reads `spent.json`, in which a sweep records the time and the env steps that it has used."""

from pathlib import Path
from typing import Any

from hybrid_search.errors import CorruptFileError
from hybrid_search.storage.files import read_json

USAGE_FILE = "spent.json"


def read_sweep_usage(sweep_path: Path) -> dict[str, Any]:
    """Return the contents of `spent.json`, or an empty dict if it is missing or corrupt."""
    try:
        return read_json(sweep_path / USAGE_FILE, ["seconds", "sample_steps"], remedy="")
    except CorruptFileError:
        return {}
