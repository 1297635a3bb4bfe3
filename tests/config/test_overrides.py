"""Parsing, quoting and classification of overrides."""

import random
from pathlib import Path

import pytest

from hybrid_search.config.compose import compose_config, find_explicit_overrides
from hybrid_search.config.overrides import ExplicitOverrides, complete_overrides, parse_overrides
from hybrid_search.settings.base import format_value


def test_any_formatted_string_parses_back_to_itself():
    rng = random.Random(0)
    fragments = [*"ab1 ,.:=[]{}()'\"\\_-/üe", "null", "True", "1e3", "inf", "\\'"]
    for _ in range(400):
        text = "".join(rng.choices(fragments, k=rng.randrange(5)))
        for value in (text, [text, 1], {"k": text}):
            assert parse_overrides([f"key={format_value(value)}"])[0].value() == value


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("hydra.run.dir=läuf", "läuf"),
        ("hydra.run.dir=runs/lr=0.1 (2)", "runs/lr=0.1 (2)"),
        ("env.kwargs.city=São Paulo", "São Paulo"),
        ("env.kwargs.cities=[Zürich, Bern,7]", ["Zürich", "Bern", 7]),
        ("env.kwargs={city:Zürich,n:2}", {"city": "Zürich", "n": 2}),
    ],
)
def test_missing_quotes_are_added(override, expected):
    assert parse_overrides(complete_overrides([override]))[0].value() == expected


def test_key_implies_its_group_unless_the_user_selects_one():
    assert complete_overrides(["network.gru_hidden_size=8", "env.kwargs.g=1"]) == [
        "network.gru_hidden_size=8",
        "++env.kwargs.g=1",
        "network=gru",
    ]
    assert complete_overrides(["env.id=X-v0", "env=pendulum"]) == ["env.id=X-v0", "env=pendulum"]
    assert complete_overrides(["env.id=X-v0"], imply_groups=False) == ["env.id=X-v0"]


def test_explicit_key_overlaps_its_parents_and_children_only():
    explicit = ExplicitOverrides(frozenset(["env.kwargs"]), {})
    assert all(map(explicit.overlaps, ["env", "env.kwargs", "env.kwargs.g"]))
    assert not any(map(explicit.overlaps, ["env.id", "env.kwargs_extra"]))


def test_only_matching_conditional_values_of_a_user_file_are_explicit():
    Path("conf/env").mkdir(parents=True)
    Path("conf/env/heavy.yaml").write_text(
        "defaults: [gym, _self_]\n"
        "id: Pendulum-v1\n"
        "_when_: {algo=ppo: {kwargs: {g: 12.0}}, algo=es: {max_episode_steps: 5}}\n"
    )
    explicit = find_explicit_overrides(compose_config(["algo=ppo", "env=heavy", "seed=1"]).hydra)
    assert explicit.keys == {"env.id", "env.kwargs.g", "seed"}
    assert explicit.groups == {"algo": "ppo", "env": "heavy"}
