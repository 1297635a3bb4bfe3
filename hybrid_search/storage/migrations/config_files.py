"""Migrates a run's `config.yaml` or a sweep's `best.yaml` that is passed to `-cn`."""

from pathlib import Path
from typing import Any

from hybrid_search.storage.migrations.settings import migrate_settings, warn_about_removed_settings

_GENERATED_FILE_HEADERS = (
    b"# The settings of this folder's run, written by hybrid-search.",
    b"# The sweep's winner. Run it with:",
)
_RUN_FILES = ("metrics.jsonl", "checkpoint.safetensors")


def migrate_config_file(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Migrate the contents of a config file if an earlier release generated it.

    A file that the user wrote is returned unchanged, so that an outdated key in it is reported.

    Args:
        path: The file.
        values: Its contents.
    """
    has_header = path.read_bytes().startswith(_GENERATED_FILE_HEADERS)
    # In format 1, a run's config has no header.
    is_run_config = path.name == "config.yaml" and any(
        path.with_name(name).exists() for name in _RUN_FILES
    )
    if not (has_header or is_run_config):
        return values
    warn_about_removed_settings(values.get("algo"))
    return migrate_settings(values)
