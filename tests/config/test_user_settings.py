"""Defaults and overrides of the settings that a user's algorithm declares."""

import enum
import math
from collections.abc import Callable
from pathlib import Path

import pytest
from helpers import compose_settings, run_command
from pydantic import BaseModel, Field

import hybrid_search
from hybrid_search.algorithms.registry import ALGORITHMS
from hybrid_search.config.compose import apply_overrides, compose_config, drop_hydra_node
from hybrid_search.settings.algo import AlgoSettings

ALGORITHM_MODULE = """
from hybrid_search import Algorithm, register
from hybrid_search.settings.algo import AlgoSettings

class SpreadSettings(AlgoSettings):
    spread: float = 1.0

@register("spread_search")
class SpreadSearch(Algorithm):
    Settings = SpreadSettings
"""


class Mode(enum.Enum):
    FAST = "fast"


class Schedule(BaseModel):
    period: int = 1


class TypedSettings(AlgoSettings):
    elite_count: int = 2
    schedule: Schedule = Schedule(period=3)
    bounds: tuple[float, float] = (0.1, 0.2)
    lax_bounds: tuple[float, float] = Field((0.1, 0.2), strict=False)
    mode: Mode = Mode.FAST
    log_path: Path = Path("log.txt")
    tags: set[str] = Field(default_factory=set)
    parent_count: int = Field(default_factory=lambda values: 2 * values["elite_count"])
    transform: Callable[[float], float] = math.sqrt
    limit: float = math.inf
    decay: float = Field(0.5, alias="lambda")


def write_algorithm_file(name):
    Path("conf/algo").mkdir(parents=True)
    Path("conf/algo/mine.yaml").write_text(
        f"defaults: [/network@_global_.network: mlp]\nname: {name}\nnormalize_observations: false\n"
    )


@pytest.fixture
def typed_algorithm(monkeypatch):
    class TypedSearch(hybrid_search.Algorithm):
        Settings = TypedSettings

    monkeypatch.setitem(ALGORITHMS, "typed_search", TypedSearch)
    write_algorithm_file("typed_search")


@pytest.mark.usefixtures("typed_algorithm")
def test_defaults_of_any_type_are_preserved():
    expected = TypedSettings(name="typed_search", normalize_observations=False)
    assert compose_settings("algo=mine").algo == expected


@pytest.mark.usefixtures("typed_algorithm")
@pytest.mark.parametrize("prefix", ["", "+"])
def test_omitted_setting_is_overridable_with_or_without_plus(prefix):
    assignments = ["elite_count=5", "schedule.period=4", "lax_bounds=[1,2]"]
    overrides = [f"{prefix}algo.{assignment}" for assignment in assignments]
    algo = compose_settings("algo=mine", *overrides).algo
    assert (algo.elite_count, algo.schedule.period, algo.lax_bounds) == (5, 4, (1, 2))
    assert algo.parent_count == 10
    # A sweep applies its fixed overrides to a composed config.
    base_config = drop_hydra_node(compose_config(["algo=mine"]))
    assert apply_overrides(base_config, overrides).algo.elite_count == 5


@pytest.mark.parametrize(
    "args",
    [
        "algo=mine algo.spread=2.5 --cfg job",
        pytest.param(
            "-m algo=mine +algo.spread=2.5 hydra.sweeper.dry_run=true", marks=pytest.mark.slow
        ),
        pytest.param(
            "-m algo=mine,es algo.spread=2.5,3.5 hydra.sweeper.dry_run=true", marks=pytest.mark.slow
        ),
    ],
)
def test_setting_with_a_renamed_key_is_accepted_before_its_module_is_imported(args):
    Path("spread_search.py").write_text(ALGORITHM_MODULE)
    write_algorithm_file("spread_search:spread_search")
    process = run_command(*args.split())
    assert process.returncode == 0, process.stderr
