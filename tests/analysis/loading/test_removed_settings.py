"""Runs that differ only in a setting that has since been removed."""

import shutil
from pathlib import Path

import pytest

from hybrid_search import cli
from hybrid_search.analysis.loading.groups import group_runs
from hybrid_search.analysis.loading.runs import Run

FORMAT_2 = Path(__file__).parents[2] / "storage/format_2"


def test_runs_with_and_without_genetic_search_are_not_pooled():
    paths = [Path("genetic"), Path("plain")]
    for path in paths:
        shutil.copytree(FORMAT_2 / "finished/adaptive_genetic", path)
    for path in (Path("plain/config.yaml"), Path("plain/run.json")):
        text = path.read_text().replace("rival_share: 0.5", "rival_share: null")
        path.write_text(text.replace('"rival_share": 0.5', '"rival_share": null'))
    (task,) = group_runs(map(Run.load, paths))
    assert {group.label for group in task.groups} == {
        "adaptive_ppo rival_share=0.5",
        "adaptive_ppo rival_share=null",
    }


@pytest.mark.slow
def test_continued_run_keeps_its_removed_settings():
    shutil.copytree(FORMAT_2 / "unfinished/adaptive_genetic", "run")
    cli.main(["resume", "run"])
    assert "rival_share" not in Path("run/config.yaml").read_text()
    assert Run.load(Path("run")).removed_settings == {"algo.rival_share": 0.5}
