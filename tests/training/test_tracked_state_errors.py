"""Errors for a user's algorithm whose state a resumed run would lose."""

import pytest
from helpers import train_quickly

from hybrid_search import Algorithm, register
from hybrid_search.algorithms.registry import ALGORITHMS
from hybrid_search.errors import ConfigError
from hybrid_search.settings.algo import RecombineSettings
from hybrid_search.storage.run_directory import RunDirectory


@pytest.mark.parametrize(
    ("defect", "expected_message"),
    [
        ("reassigned", r"assigns a new value to self\.state\.sigma"),
        ("immutable", "tracks sigma=0.5, which cannot be changed in place"),
        ("tracked_late", "tracks state during an iteration"),
    ],
)
def test_unrestorable_state_raises_before_any_metrics_are_written(
    defect, expected_message, monkeypatch
):
    # This makes monkeypatch remove the registration after the test.
    monkeypatch.setitem(ALGORITHMS, "defective", None)
    del ALGORITHMS["defective"]

    @register("defective")
    class DefectiveAlgorithm(Algorithm):
        Settings = RecombineSettings

        def setup(self):
            sigma = 0.5 if defect == "immutable" else self.operators.initial_parameters()
            self.state = {"sigma": sigma}
            self.operators.track(**self.state)

        def iterate(self, params):
            if defect == "tracked_late":
                self.operators.track(params=params)
            self.state["sigma"] = self.state["sigma"] * 0.5
            return params

    with pytest.raises(ConfigError, match=expected_message):
        train_quickly("es", "cartpole", "algo.name=defective", run_dir="run")
    assert not RunDirectory("run").read_metrics()
