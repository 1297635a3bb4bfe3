"""The help for a setting describes the algorithm in use."""

from hybrid_search.algorithms.pbt import PbtSettings
from hybrid_search.config.compose import compose_config
from hybrid_search.settings.algo import ScoreSettings
from hybrid_search.settings_docs import format_settings_help, generate_settings_docs

PBT_POPULATION = PbtSettings.model_fields["population"].description
ES_POPULATION = ScoreSettings.model_fields["population"].description


def get_help(*overrides):
    return " ".join(format_settings_help(compose_config(overrides)).split())


def find_scopes(page, key):
    """Return the algorithms to which each row of `key` is limited, by the row's description."""
    cells = [line.split(" | ")[2] for line in page.splitlines() if line.startswith(f"| `{key}` ")]
    parts = [cell.removesuffix(". |").partition(" Only: ") for cell in cells]
    return {description: set(scope.split(", ")) for description, _, scope in parts}


def test_help_has_the_descriptions_of_the_chosen_algorithm_and_no_unused_setting():
    es_help = get_help("algo=es", "env=acrobot")
    pbt_help = get_help("algo=pbt", "env=acrobot")
    assert ES_POPULATION in es_help
    assert PBT_POPULATION in pbt_help
    assert ES_POPULATION not in pbt_help
    assert "optimizer, for the ES update" in es_help
    assert "network.initial_std=" in pbt_help
    assert "network.initial_std=" not in es_help


def test_help_of_an_incomplete_config_has_its_values():
    assert "id: ???" in get_help("env=gym")


def test_reference_has_one_row_per_meaning_and_omits_algorithms_that_ignore_a_setting():
    page = generate_settings_docs()
    population_scopes = find_scopes(page, "algo.population")
    assert population_scopes[PBT_POPULATION] == {"pbt"}
    assert "es" in population_scopes[ES_POPULATION]
    for key, using_algo, ignoring_algo in [
        ("algo.apply_mean_update", "es_ppo", "max_ppo"),
        ("algo.max_fitness_step_fraction", "alt_ppo", "adaptive_ppo"),
        ("network.critic_width", "ppo", "es"),
    ]:
        (scope,) = find_scopes(page, key).values()
        assert using_algo in scope
        assert ignoring_algo not in scope
