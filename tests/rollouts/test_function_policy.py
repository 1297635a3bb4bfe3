"""Loading a user's function, and the validation of its actions."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from hybrid_search._utils.imports import is_function_reference
from hybrid_search.errors import ConfigError
from hybrid_search.rollouts.function_policy import FunctionPolicy, load_policy_function

BOX = spaces.Box(-1, 1, (2,))
DISCRETE = spaces.Discrete(3, start=1)
NESTED = spaces.Dict({"force": spaces.Box(-1, 1, (1,)), "gear": DISCRETE})


def compute_flat_action(action, space):
    return FunctionPolicy(lambda _: action, space).compute_flat_action(None).tolist()


@pytest.mark.parametrize(
    ("action", "space", "expected"),
    [
        ((0.5, 7), BOX, [0.5, 1]),
        ((np.array([[0.5, 0]]), None), BOX, [0.5, 0]),
        (np.array(3), DISCRETE, [3]),
        ({"force": -0.5, "gear": 2}, NESTED, [2, -0.5]),
    ],
)
def test_action_is_flattened_and_clipped(action, space, expected):
    assert compute_flat_action(action, space) == expected


@pytest.mark.parametrize(
    ("action", "space", "message"),
    [
        (0.5, BOX, r"shape \(\), not \(2,\)"),
        ([0, np.nan], BOX, "not finite"),
        (None, BOX, "not numeric"),
        (0, DISCRETE, "not an integer from 1 to 3"),
        (1.5, DISCRETE, "not an integer"),
        ({"force": 0}, NESTED, "wrong structure"),
    ],
)
def test_invalid_action_is_rejected(action, space, message):
    with pytest.raises(ConfigError, match=message):
        compute_flat_action(action, space)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("tank_env:fill", "has no 'fill'"),
        ("tank_env:EPISODE_LENGTH", "not callable"),
        ("operator:add", "only an observation"),
        ("tank_env:NegatedObservation", "cannot be instantiated"),
    ],
)
def test_invalid_reference_is_rejected(reference, message):
    with pytest.raises(ConfigError, match=message):
        load_policy_function(reference)


def test_bound_method_resets_its_object():
    controller = load_policy_function("tank_env:RampController")
    FunctionPolicy(controller.__call__, BOX).reset()
    assert controller.inflow == 0


def test_existing_path_is_not_a_reference():
    assert is_function_reference("package.module:model.predict")
    assert not is_function_reference("outputs/12:30")
    Path("run:a").mkdir()
    assert not is_function_reference("run:a")
