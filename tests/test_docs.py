import csv
import re
from pathlib import Path

import pytest
import yaml
from doc_commands import run_page
from helpers import ROOT, compose_settings

from hybrid_search import load_policy
from hybrid_search.settings.base import get_by_path
from hybrid_search.storage.migrations.renames import REMOVED_KEYS, RENAMED_KEYS, RENAMED_OBJECTIVES

MANUAL_PAGES = [
    "README.md",
    *sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")),
]


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def parse_value(text):
    return float(text) if text[0].isdigit() else yaml.safe_load(text)


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param("docs/tutorial.md", marks=pytest.mark.slow),
        "docs/guides/from_sb3.md",
        pytest.param("README.md", marks=pytest.mark.slow),
    ],
)
def test_introductory_commands_run(page):
    assert run_page(page)
    assert list(Path.cwd().rglob("summary.json"))


@pytest.mark.parametrize("page", [*MANUAL_PAGES, "CHANGELOG.md"])
def test_relative_links_resolve(page):
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = (ROOT / page).parent / relative_path if relative_path else ROOT / page
        assert target.exists(), relative_path
        if anchor:
            assert anchor in list_anchors(target)


@pytest.mark.parametrize("old_name", [*RENAMED_KEYS, *REMOVED_KEYS, *RENAMED_OBJECTIVES])
def test_old_name_is_in_changelog_and_not_in_manual(old_name):
    pattern = re.compile(rf"`{re.escape(old_name)}\b")
    assert pattern.search(read_page("CHANGELOG.md"))
    pages = set(MANUAL_PAGES)
    if old_name == "mean_return":  # It is no longer an objective, but a column of `eval`'s table.
        pages.remove("docs/guides/robustness.md")
    assert not [page for page in pages if pattern.search(read_page(page))]


def test_stable_baselines3_comparison_lists_actual_defaults():
    values = compose_settings("algo=ppo", "env=gym", "env.id=LunarLander-v3").to_dict()
    row_pattern = r"^\|[^|]+\|[^|]+\| `([\w.]+)` \| ([^|]+) \|$"
    rows = re.findall(row_pattern, read_page("docs/guides/from_sb3.md"), re.MULTILINE)
    assert len(rows) > 20
    for key, value_text in rows:
        assert get_by_path(values, key) == parse_value(value_text), key


@pytest.mark.parametrize(
    ("page", "example"),
    [
        ("docs/tutorial.md", "corridor.py"),
        ("docs/guides/extending.md", "softmax_ppo.py"),
        ("docs/guides/extending.md", "conf/algo/softmax_ppo.yaml"),
        ("docs/guides/extending.md", "cem_rl.py"),
    ],
)
def test_page_shows_the_current_example(page, example):
    source = re.sub(r'\A""".*"""\n\n', "", read_page(f"examples/{example}"))
    assert source in read_page(page)


@pytest.mark.parametrize(
    "algo", ["ppo", "es", "es_ppo", "max_ppo", "alt_ppo", "pbt", "adaptive_ppo", "sac", "erl"]
)
def test_algorithm_page_lists_actual_defaults(algo):
    values = compose_settings(f"algo={algo}", "env=Pendulum-v1").to_dict()
    _, settings_section = read_page(f"docs/algorithms/{algo}.md").split("## Settings")
    table, *_ = settings_section.split("##")
    rows = re.findall(r"^\| `([\w.]+)` \| ([^|]+) \|", table, re.MULTILINE)
    assert len(rows) >= 5
    for key, value_text in rows:
        assert get_by_path(values, key) == parse_value(value_text), key


@pytest.mark.slow
def test_heating_tutorial_ends_with_an_onnx_model_of_the_tuned_policy():
    assert run_page("docs/heating.md") == 7
    (snippet,) = re.findall(r"```python\n(.*?)```", read_page("docs/heating.md"), re.DOTALL)
    variables = {}
    exec(snippet, variables)
    expected_action = load_policy("outputs/tuned/best")(variables["observation"])
    assert variables["power_kw"][0] == pytest.approx(expected_action, abs=1e-4)
    with Path("outputs/robustness/robustness.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 8
    assert "thermostat" in Path("report/index.html").read_text()
