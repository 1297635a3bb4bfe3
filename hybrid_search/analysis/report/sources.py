"""Sorts the positional arguments of a report into runs, robustness tables and functions."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hybrid_search._utils.imports import is_function_reference
from hybrid_search.analysis.loading.discovery import find_run_directories
from hybrid_search.analysis.loading.results import StrPath
from hybrid_search.analysis.robustness_files import find_robustness_tables
from hybrid_search.errors import ConfigError

type FunctionSource = str | Callable[..., Any]
"""A function policy, or its `module:function` reference."""


class ReportSources:
    """The inputs of a report.

    Args:
        sources: Directories, functions and `module:function` references.

    Attributes:
        functions: The distinct functions by name. Different ones with one name are numbered.
        robustness_paths: The `robustness.csv` files under the directories.
        run_roots: The directories, except those that have robustness tables and no runs.

    Raises:
        ConfigError: If there is a function but no directory for runs.
    """

    def __init__(self, sources: Iterable[StrPath | FunctionSource]) -> None:
        self.functions: dict[str, FunctionSource] = {}
        directories = []
        for source in sources:
            if callable(source):
                self._add_function(source)
            elif is_function_reference(source):
                self._add_function(os.fspath(source))
            else:
                directories.append(Path(source))
        self.robustness_paths = find_robustness_tables(directories)
        self.run_roots = [root for root in directories if not self._has_only_tables(root)]
        if self.functions and not self.run_roots:
            raise ConfigError(
                f"{next(iter(self.functions))} is evaluated on the final episodes of runs. "
                "Pass a directory that contains runs too."
            )

    def _add_function(self, function: FunctionSource) -> None:
        from hybrid_search.rollouts.function_policy import get_function_name

        if function not in self.functions.values():
            name = get_function_name(function)
            if name in self.functions:
                name = f"{name} ({len(self.functions) + 1})"
            self.functions[name] = function

    def _has_only_tables(self, root: Path) -> bool:
        has_tables = bool(self.robustness_paths and find_robustness_tables([root]))
        return has_tables and not find_run_directories([root], allow_empty=True)
