"""The coordinates of a trial relative to the default settings."""

from collections.abc import Container

from hybrid_search.errors import ConfigError
from hybrid_search.sweep.space.dimension import TrialParams
from hybrid_search.sweep.space.search_space import SearchSpace

_CHOICE_OFFSET = 0.5
"""The offset along each of the two choices that differ, in a dimension that has no order."""
_MIDPOINT = 0.5


class OffsetEncoder:
    """Measures trials against the defaults of their own algorithm.

    Args:
        space: The search space.
    """

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self._defaults_by_branch: dict[tuple, TrialParams] = {}

    def compute_offsets(self, params: TrialParams, keys: Container[str]) -> dict[str, float]:
        """Return the nonzero coordinates of a trial, in units of each dimension's length.

        A dimension of numbers has one coordinate, named by its key. Any other has one for each
        choice, named `KEY=CHOICE`. A config group is measured against its first choice.

        Args:
            params: The trial's parameters.
            keys: Those of their keys to measure.
        """
        space = self._space
        conditioning_keys = space.conditioning_keys
        branch = {key: params[key] for key in sorted(conditioning_keys & params.keys())}
        first_combination = next(space.iter_group_combinations())
        branch_defaults = self._get_defaults(branch)
        offsets = {}
        for key, dimension in space.get_dimensions(params).items():
            is_conditioning = key in conditioning_keys
            defaults = self._get_defaults(first_combination) if is_conditioning else branch_defaults
            default = defaults.get(key)
            if key not in keys or params[key] == default:
                continue
            if len(set(dimension.get_endpoints())) == 1:
                continue
            if dimension.is_ordered:
                origin = _MIDPOINT if default is None else dimension.get_position(default)
                if default is None:  # No value of this dimension is as near as the default itself.
                    offsets[f"{key}=None"] = -_CHOICE_OFFSET
                offsets[key] = dimension.get_position(params[key]) - origin
            else:
                offsets[f"{key}={params[key]}"] = _CHOICE_OFFSET
                offsets[f"{key}={default}"] = -_CHOICE_OFFSET
        return offsets

    def _get_defaults(self, branch: TrialParams) -> TrialParams:
        """Return the defaults, given the values in `branch`. An invalid one has no others."""
        branch_id = tuple(branch.items())
        if branch_id not in self._defaults_by_branch:
            try:
                self._defaults_by_branch[branch_id] = self._space.get_default_params(branch)
            except ConfigError:
                self._defaults_by_branch[branch_id] = branch
        return self._defaults_by_branch[branch_id]
