import numpy as np
import pytest
import torch

from hybrid_search._utils.state import load_array
from hybrid_search.errors import ConfigError
from hybrid_search.storage.run_directory import RunDirectory


def test_nested_state_survives_round_trip():
    run_directory = RunDirectory("run")
    json_state = {"empty": {}, "a/b": {"none": None, "list": [1, {"c": 2}]}, "large": 2**100}
    array = np.arange(6).reshape(2, 3).T
    run_directory.write_checkpoint(
        json_state | {"arrays": {"x/y": array, "tensor": torch.ones(2), "scalar": np.int64(3)}}
    )
    state = run_directory.read_checkpoint()
    arrays = state.pop("arrays")
    assert state == json_state
    assert np.array_equal(arrays["x/y"], array)
    assert np.array_equal(arrays["tensor"], [1, 1])
    assert arrays["scalar"] == 3


@pytest.mark.parametrize("state", [{}, {"weights": np.zeros((1, 3))}])
def test_load_array_rejects_missing_key_and_other_shape(state):
    with pytest.raises(ConfigError, match=r"no weights of shape \(2, 3\)"):
        load_array(state, "weights", torch.zeros(2, 3))
