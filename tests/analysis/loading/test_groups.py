"""The grouping of runs into tasks and labelled configurations."""

from written_runs import write_run

from hybrid_search.analysis.loading.groups import group_runs


def test_labels_contain_only_enough_settings_to_distinguish_configurations():
    default_run = write_run("a", [1], 1, "ppo")
    modified_run = write_run(
        "b",
        [1],
        1,
        "ppo",
        algo__clip=0.1,
        algo__gamma=0.9,
        algo__epochs=7,
        optimizer__lr=0.00123456,
    )
    (task,) = group_runs([default_run, modified_run])
    assert {group.label for group in task.groups} == {"ppo lr=0.0001", "ppo lr=0.001235"}


def test_runs_are_grouped_by_settings_that_affect_results():
    runs = [
        write_run("a", [1], 1, seed=0),
        write_run("b", [1], 1, seed=1, checkpoint__every_seconds=1),
        write_run("c", [1], 1, algo__sigma2=0.5),
        write_run("d", [1], 1, algo="ppo"),
        write_run("duplicate", [1], 1, algo="ppo", algo__newer_setting=None),
        write_run("e", [1], 1, env__kwargs={"wind": 1}),
    ]
    default_task, wind_task = group_runs(runs)
    assert default_task.name == "CartPole-v0"
    assert wind_task.name == "CartPole-v0 wind=1"
    group_sizes = [(group.label, len(group.runs)) for group in default_task.groups]
    assert group_sizes == [("es sigma2=0.1", 2), ("es sigma2=0.5", 1), ("ppo", 1)]
    assert any(warning.startswith("Duplicate runs: 1") for warning in default_task.warnings)
