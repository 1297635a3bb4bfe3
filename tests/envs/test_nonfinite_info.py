"""A NaN or infinite `info` value is counted, and never passes a constraint."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from hybrid_search.analysis.constraints import parse_constraints
from hybrid_search.analysis.objectives import Objective
from hybrid_search.envs.info import add_step_info, extract_episode_info
from hybrid_search.envs.vector_info import VectorInfoAccumulator


def reduce_in_python_env(costs):
    statistics_by_key = {}
    for cost in costs:
        add_step_info(statistics_by_key, {"cost": cost, "name": "text"})
    return extract_episode_info({"cost": costs[-1]}, statistics_by_key)


def reduce_in_vector_env(costs):
    accumulator = VectorInfoAccumulator(2, is_same_step=False)
    for index, cost in enumerate(costs, 1):
        info = {"cost": np.array([cost, 0.0]), "name": np.array(["text"] * 2, object)}
        infos = accumulator.add_step(info, np.ones(2, bool), np.full(2, index == len(costs)))
    assert "cost_nonfinite_sum" not in infos[1]
    return infos[0]


@pytest.mark.parametrize("reduce_costs", [reduce_in_python_env, reduce_in_vector_env])
@pytest.mark.parametrize("value", [math.inf, math.nan, np.float32("inf")])
def test_nonfinite_cost_fails_a_constrained_run(reduce_costs, value):
    objective = Objective("final_return", 1, constraints=parse_constraints("info.cost_sum<=1"))
    info = reduce_costs([value, value, 0.0])
    assert (info["cost_sum"], info["cost_nonfinite_sum"]) == (0, 2)
    assert not any(key.startswith("name") for key in info)
    error = objective.get_missing_metric_error(SimpleNamespace(summary={"info": info}))
    assert "info['cost'] was NaN or infinite" in error

    finite_run = SimpleNamespace(summary={"info": reduce_costs([1.0, 0.0])})
    assert objective.get_missing_metric_error(finite_run) is None
