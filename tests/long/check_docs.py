"""`make test-docs`: the commands of the documentation pages that `make test` does not run."""

import pytest
from doc_commands import run_page

PAGE_NAMES = [
    "algorithms/adaptive_ppo",
    "algorithms/alt_ppo",
    "algorithms/es",
    "algorithms/es_ppo",
    "algorithms/max_ppo",
    "algorithms/pbt",
    "algorithms/ppo",
    "algorithms/sac",
    "guides/budgets",
    "guides/configuration",
    "guides/constraints",
    "guides/environments",
    "guides/extending",
    "guides/networks",
    "guides/policies",
    "guides/reports",
    "guides/robustness",
    "guides/runs",
    "guides/simulators",
    "guides/sweeps",
    "guides/tracking",
    "guides/tuning",
    "guides/warm_start",
]


@pytest.mark.parametrize("page_name", PAGE_NAMES)
def test_page_commands_run(page_name):
    assert run_page(f"docs/{page_name}.md")
