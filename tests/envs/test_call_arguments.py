"""Lists from YAML reach tuple and array parameters as tuples and arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import gymnasium as gym
import numpy as np
import numpy.typing as npt
import pytest
import torch
from awkward_envs import ConstantReward
from helpers import compose_settings

from hybrid_search._utils.call_arguments import convert_kwargs
from hybrid_search.envs.factory import create_env_factory
from hybrid_search.errors import ConfigError

if TYPE_CHECKING:
    from numpy.typing import NDArray

DEFAULT_WEIGHTS = np.ones(2, np.float32)


class Point(NamedTuple):
    x: int
    y: int


class Base:
    def __init__(self, inherited: tuple[int, int] | None = None):
        pass


class Target(Base):
    def __init__(
        self,
        plain=None,
        shape: int | tuple[int, ...] = 1,
        goal=(0, 0),
        walls=((0, 0),),
        path: Sequence[tuple[int, int]] | None = None,
        sizes: Sequence[int] = (1,),
        items: list[int] | tuple[int, ...] | None = None,
        named: dict[str, tuple[int, int]] | None = None,
        point: Point | None = None,
        quoted: "tuple[int, int] | None" = None,  # noqa: UP037
        array: np.ndarray = None,
        typed: npt.NDArray[np.float16] | None = None,
        unimported: NDArray[np.int8] | None = None,
        weights=DEFAULT_WEIGHTS,
        tensor: torch.Tensor | None = None,
        **kwargs,
    ):
        super().__init__(**kwargs)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("plain", [1, 2], [1, 2]),
        ("shape", [1, 2], (1, 2)),
        ("shape", 3, 3),
        ("goal", [1, 2], (1, 2)),
        ("walls", [[1, 2], [3, 4]], ((1, 2), (3, 4))),
        ("path", [[1, 2]], [(1, 2)]),
        ("sizes", [1, 2], (1, 2)),
        ("items", [1, 2], [1, 2]),
        ("named", {"start": [1, 2]}, {"start": (1, 2)}),
        ("point", [1, 2], Point(1, 2)),
        ("quoted", [1, 2], (1, 2)),
        ("inherited", [1, 2], (1, 2)),
        ("array", [0.8, 0.2], np.array([0.8, 0.2])),
        ("typed", [1, 2], np.float16([1, 2])),
        ("unimported", [1, 2], np.int8([1, 2])),
        ("weights", [1, 2], np.float32([1, 2])),
        ("tensor", [0.5], torch.tensor([0.5])),
        ("plain", [{"_tuple_": [1, {"_tuple_": [2]}]}], [(1, (2,))]),
        ("plain", {"_array_": [1], "dtype": "uint8"}, np.uint8([1])),
        ("plain", {"_tensor_": [1], "dtype": "float32"}, torch.tensor([1.0])),
        ("goal", {"_list_": [1, 2]}, [1, 2]),
    ],
)
def test_list_follows_annotation_default_or_marker(name, value, expected):
    assert repr(convert_kwargs(Target, {name: value}, "kwargs")[name]) == repr(expected)


@pytest.mark.parametrize(
    "kwargs", [{"array": [[1], [1, 2]]}, {"plain": {"_tuple_": 1}}, {"point": [1]}]
)
def test_invalid_value_is_reported_with_its_setting(kwargs):
    with pytest.raises(ConfigError, match=rf"env\.kwargs\.{min(kwargs)}=.* cannot be converted"):
        convert_kwargs(Target, kwargs, "env.kwargs")


class Maze(ConstantReward):
    def __init__(self, start, goal=(0, 0), extra=None):
        self.arguments = [start, goal, extra]


@pytest.mark.parametrize(("convert_lists", "sequence_class"), [(True, tuple), (False, list)])
def test_env_receives_tuples_unless_its_run_is_older(convert_lists, sequence_class, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Maze-v0", Maze, kwargs={"start": (0, 0)})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    overrides = ["env.id=Maze-v0", "env.kwargs={start:[1,2],goal:[3,4],extra:{_tuple_:[5]}}"]
    if not convert_lists:
        overrides.append("env.convert_lists=false")
    env = create_env_factory(compose_settings(*overrides).env, None)()
    assert env.unwrapped.arguments == [sequence_class([1, 2]), sequence_class([3, 4]), (5,)]


def test_gymnasium_wrapper_receives_tuple():
    wrappers = "env.wrappers=[{name:ReshapeObservation,kwargs:{shape:[2,2]}}]"
    env = create_env_factory(compose_settings("env=cartpole_v1", wrappers).env, None)()
    assert env.reset(seed=0)[0].shape == (2, 2)
