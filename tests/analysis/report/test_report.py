"""The report's conclusions, tables, figures and options, on runs with chosen results."""

import csv
import html
import re
from pathlib import Path

import pytest
from helpers import snapshot_directory
from written_runs import write_experiment, write_run, write_sweep_manifest

from hybrid_search import cli, load_results, write_report
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.analysis.report.importance import compute_param_importances
from hybrid_search.analysis.report.sweep_view import load_sweep_views
from hybrid_search.errors import ConfigError


def read_table(name):
    with Path(f"report/tables/{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def read_page():
    return Path("report/index.html").read_text()


def read_first_conclusion():
    match = re.search(r'class="conclusion first">(?:<a.*?</a>: )?(.*)</p>', read_page())
    return html.unescape(match[1])


@pytest.mark.parametrize(
    ("means", "seed_count", "expected_text"),
    [
        ((100, 150), 5, "better than ppo. The difference is statistically significant."),
        ((100, 150), 3, "too few seeds for a significance test, which needs four each."),
        ((150, 100, 150), 5, "It does not differ significantly from"),
    ],
)
def test_page_starts_with_conclusion(means, seed_count, expected_text, blank_figures):
    write_experiment("runs", means, seed_count)
    write_report("runs", axes=[])
    assert "has the best final return" in read_first_conclusion()
    assert expected_text in read_first_conclusion()


def test_options_select_configurations_names_baseline_and_metric():
    write_experiment("runs", (100, 150, 50, 120))
    arguments = ["report", "runs", "--show", "es", "--show", "ppo*", "--axis", "steps"]
    arguments += ["--rename", "ppo lr=0.0002", "Proposed", "--baseline", "ppo lr=0.0001"]
    arguments += ["--metric", "info.crashes", "--lower-is-better"]
    cli.main(arguments)

    names = [row["Configuration"] for row in read_table("CartPole-v0_summary")]
    assert names == ["es", "ppo lr=0.0001", "Proposed"]
    es_row, renamed_row = read_table("CartPole-v0_pairs")
    assert float(es_row["Difference"]) == pytest.approx(-50, abs=10)
    assert renamed_row["Configuration"] == "Proposed"
    assert renamed_row["P(improvement)"] == "1.0"
    assert renamed_row["Significant at 5%"] == "yes"
    assert read_first_conclusion().startswith("es has the best crashes")

    pdf = Path("report/figures/CartPole-v0_comparison_steps.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 234 " in pdf
    assert b"/FontFile2" in pdf
    assert b"/Subtype /Image" not in pdf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"show": ["sac"]}, "unknown configuration 'sac'. Choose from 'es', 'ppo'"),
        ({"baseline": "sac"}, "unknown configuration 'sac'"),
        ({"metric": "info.luck"}, "'info.crashes'"),
        ({"metric": "mean_return"}, "renamed to return_auc"),
        ({"rename": {"es": "ppo"}}, "would both be called 'ppo'"),
        ({"ranges": {"CartPole-v0": (5, 5)}}, "from a worse score to a better"),
    ],
)
def test_invalid_option_raises_before_writing(options, message):
    write_experiment("runs", (1, 2), seed_count=1)
    with pytest.raises(ConfigError, match=message):
        write_report("runs", **options)
    assert not Path("report").exists()


@pytest.mark.parametrize(
    ("metric", "expected_difference"), [("final_return", 110 - 100), ("steps_to_target", 500 - 550)]
)
def test_failed_run_and_missed_target_count_as_worst(metric, expected_difference, blank_figures):
    write_run("runs/es0", [200, 200], 200)
    write_run("runs/es1", [200], seed=1, failure="diverged")
    write_run("runs/ppo0", [9, 200, 200], 180, "ppo", seed=0)
    write_run("runs/ppo1", [9] * 8, 20, "ppo", seed=1)
    write_report("runs", metric=metric, axes=[])
    assert float(read_table("CartPole-v0_pairs")[0]["Difference"]) == expected_difference


def write_two_tasks():
    write_experiment("runs", (100, 200), task="Small-v0", scale=0.01)
    write_experiment("runs", (100, 200), task="Large-v0", scale=100)


def test_tasks_have_equal_weight_at_any_return_scale():
    write_two_tasks()
    write_report("runs", axes=[])
    es_row, ppo_row = read_table("all_tasks_summary")
    assert float(es_row["IQM"]) == pytest.approx(1, abs=0.03)
    assert float(ppo_row["IQM"]) == pytest.approx(0.5, abs=0.03)
    assert es_row["P(improvement)"] == "1.0"
    assert es_row["Significant at 5%"] == "yes"
    assert read_first_conclusion().startswith("Over 2 tasks, es has the best")
    assert read_first_conclusion().endswith("on ppo is statistically significant.")


def test_ranges_override_normalization(blank_figures):
    write_two_tasks()
    write_report("runs", axes=[], ranges={"Small-v0": (0, 4), "Large-v0": (0, 4e4)})
    assert float(read_table("all_tasks_summary")[0]["IQM"]) == pytest.approx(0.5, abs=0.02)


def test_return_auc_is_normalized_from_untrained_return(blank_figures):
    write_two_tasks()
    write_report("runs", axes=[], metric="return_auc")
    assert [row["Counts as 0"] for row in read_table("all_tasks_ranges")] == ["0", "0"]


def test_unequal_step_counts_produce_warning(blank_figures):
    write_run("runs/es", [1] * 11, 1)
    write_run("runs/ppo", [1] * 10, 1, "ppo")
    write_report("runs", axes=[])
    assert "es used 1,100 env steps per run, and ppo 1,000" in read_page()


def write_runs_with_unequal_steps(task="CartPole-v0"):
    """ES trains three times as long as PPO and ends higher, but is lower at equal steps."""
    for seed in range(5):
        options = {"seed": seed, "env__id": task}
        write_run(f"runs/{task}/es{seed}", [10 + seed, 50, 90], 90 + seed, **options)
        write_run(f"runs/{task}/ppo{seed}", [40], 40 + seed, "ppo", **options)


def test_configuration_with_more_steps_is_compared_only_at_equal_steps(blank_figures):
    write_runs_with_unequal_steps()
    write_report("runs", axes=[])
    assert read_first_conclusion().startswith("No configuration is named the best")
    assert "es had 300 training steps per run, and ppo had 100" in read_first_conclusion()
    assert read_table("CartPole-v0_pairs")[0]["Significant at 5%"] == "unequal steps"

    write_report("runs", axes=[], metric="common_step_return")
    assert read_first_conclusion().startswith("ppo has the best return at equal steps, 42")
    (row,) = read_table("CartPole-v0_pairs")
    assert (row["Difference"], row["Significant at 5%"]) == ("-30.0", "yes")


def test_comparison_across_tasks_names_no_best_on_unequal_steps(blank_figures):
    for task in ("First-v0", "Second-v0"):
        write_runs_with_unequal_steps(task)
    write_report("runs", axes=[])
    assert "no configuration is named the best" in read_first_conclusion()
    assert read_table("all_tasks_summary")[0]["Significant at 5%"] == "unequal steps"


def test_run_that_stopped_at_its_target_counts_with_its_whole_budget(blank_figures):
    budget = {"stop__max_env_steps": 300, "stop__max_iterations": None}
    write_run("runs/es", [1, 2, 9], 9, stop_reason="max_env_steps", **budget)
    write_run("runs/ppo", [5], 5, "ppo", stop_reason="target_return", **budget)
    write_report("runs", axes=[])
    assert read_first_conclusion().startswith("es has the best")


def test_seed_that_one_configuration_lacks_does_not_decide_the_order(blank_figures):
    for seed, final_return in enumerate((10, 20, 900)):
        write_run(f"runs/es{seed}", [1], final_return, seed=seed)
    for seed, final_return in enumerate((15, 25)):
        write_run(f"runs/ppo{seed}", [1], final_return, "ppo", seed=seed)
    write_report("runs", axes=[])
    assert read_first_conclusion().startswith("ppo has the best")
    assert "better than es, on 2 of the seeds of each" in read_first_conclusion()


def test_holdout_means_cover_only_the_paired_seeds(blank_figures):
    for number, returns in enumerate([(10, 20, -900), (12, 23)]):
        options = {"algo__sigma2": 1.0 + number}
        write_run(f"sweep/trial-000{number}/seed-0", [1], number, **options)
        for seed, final_return in enumerate(returns, 1000):
            path = f"sweep/holdout/trial-000{number}/seed-{seed}"
            write_run(path, [1], final_return, seed=seed, **options)
    write_sweep_manifest("sweep", ["algo.sigma2"], seeds=[0], tune=True)
    write_report("sweep", axes=[])
    assert "On 2 unseen seeds, trial-0000 (the defaults) has final_return 15 " in read_page()
    means = {row["Final return"] for row in read_table("CartPole-v0_summary")}
    assert means == {"0.0", "1.0", "15.0", "17.5"}


def test_return_auc_has_one_value_beside_a_sweep_with_longer_runs(blank_figures):
    for name, algo, returns in (("short", "es", [10, 30]), ("long", "ppo", [5] * 8)):
        write_run(f"{name}/trial-0000/seed-0", returns, returns[-1], algo)
        write_sweep_manifest(name, ["algo"], [0], "return_auc", steps=100 * len(returns))
    write_report("short", "long", axes=[])
    training_row = read_table("CartPole-v0_training")[0]
    assert read_table("sweep_short_ranking")[0]["return_auc"] == training_row["Return AUC"] == "5.0"
    assert training_row["AUC steps"] == "200"
    assert load_results("short", "long")["return_auc"][0] == 5


def write_corrupt_runs(directory):
    corruptions = [
        ("summary.json", "{"),
        ("summary.json", "{}"),
        ("metrics.jsonl", ""),
        ("config.yaml", "algo:\nenv:\nseed: 0"),
    ]
    for index, (file_name, content) in enumerate(corruptions):
        run = write_run(f"{directory}/corrupt{index}", [1], 1)
        (run.path / file_name).write_text(content)


def test_report_includes_finished_unfinished_and_failed_runs_and_skips_corrupt_ones():
    for seed, final_return in enumerate((200, 200, 170)):
        write_run(f"runs/es{seed}", [9] * seed + [200, 200], final_return, seed=seed)
    ppo_options = {"algo": "ppo", "stop__max_iterations": 2}
    write_run("runs/ppo0", [9, 50], 50, seed=0, untrained_return=5, **ppo_options)
    write_run("runs/ppo1", [9], seed=1, failure="<script>alert(1)</script>", **ppo_options)
    write_run("more/ppo2", [9], seed=2, **ppo_options)
    write_run("more/ppo3", [], seed=3, **ppo_options)
    with Path("more/ppo2/metrics.jsonl").open("a") as metrics_file:
        metrics_file.write('{"iteration": 2, "eval_return": 1')
    write_corrupt_runs("more")
    cli.main(["report", "runs", "more", "runs/es0"])

    es_row, ppo_row = read_table("CartPole-v0_summary")
    assert float(es_row["Final return high"]) == pytest.approx(190 + 4.303 * 10, abs=0.01)
    assert es_row["Solved"] == "2 of 3"
    assert es_row["Median steps to target"] == "300.0"
    assert es_row["Median seconds to target"] == "6.0"
    assert ppo_row["Finished"] == "1 of 4"
    assert ppo_row["Solved"] == "0 of 2"
    assert ppo_row["Median steps to target"] == ""

    _, ppo_training_row = read_table("CartPole-v0_training")
    assert ppo_training_row["Volatility"] == "41.0"
    assert ppo_training_row["Best evaluation"] == "50.0"
    assert float(ppo_training_row["Return AUC"]) == pytest.approx((5 + 9 + 2 * 50) / 4)

    (comparison_row,) = read_table("CartPole-v0_pairs")
    assert comparison_row["Seeds"] == "2"
    assert comparison_row["Difference"] == "150.0"
    assert comparison_row["P(improvement)"] == "1.0"
    assert comparison_row["Significant at 5%"] == "unequal steps"

    page = read_page()
    for warning in ("Few seeds", "Unequal budgets", "Failed runs: 1", "paused runs: 2", "corrupt"):
        assert warning in page
    assert page.count("Skipped:") == 4
    assert "<script>" not in page
    link_prefixes = re.findall(r'(?:src|href)="(.{6})', page)
    assert all(prefix.startswith(("data:", "#")) for prefix in link_prefixes)
    for name in ("curves_steps", "curves_seconds", "final_returns"):
        assert Path(f"report/figures/CartPole-v0_{name}.pdf").read_bytes().startswith(b"%PDF")


def test_sweep_section_has_ranking_heat_map_importance_and_holdout_winner():
    grid = [(sigma2, lr) for sigma2 in (1.0, 0.1, 0.01) for lr in (0.1, 0.2, 0.3, 0.4)]
    for number, (sigma2, lr) in enumerate(grid):
        base_return = 100 if sigma2 == 0.1 else 0
        for seed in (0, 1):
            path = f"sweep/trial-{number:04d}/seed-{seed}"
            final_return = base_return + lr + seed
            write_run(path, [1], final_return, seed=seed, algo__sigma2=sigma2, optimizer__lr=lr)
    write_run("sweep/trial-0012/seed-0", [1], 999, algo__sigma2=5.0)
    write_run("sweep/holdout/trial-0007/seed-1000", [1], 77, seed=1000, optimizer__lr=0.4)
    write_sweep_manifest("sweep", ["algo.sigma2", "optimizer.lr"], seeds=[0, 1])
    cli.main(["report", "sweep", "--axis", "iterations"])

    ranking = read_table("sweep_sweep_ranking")
    assert ranking[0]["Trial"] == "trial-0007"
    assert ranking[-1]["Rank"] == "incomplete"
    assert "final_return 77 on 1 unseen seeds, against 100.9" in read_page()
    for name in ("heat_map_optimizer", "best_so_far"):
        assert Path(f"report/figures/sweep_sweep_{name}.png").exists()
    assert "(unseen seeds) has a mean final return of 77" in read_first_conclusion()

    (sweep,) = load_sweep_views(map(Run.load, Path("sweep").glob("trial-*/*"))).views
    history = sweep.compute_score_history()
    assert history.cumulative_steps[:2].tolist() == [200, 400]
    assert history.scores[:2].tolist() == pytest.approx([0.6, 0.7])
    assert compute_param_importances(sweep)["algo.sigma2"] > 0.7


def test_sweep_ranking_uses_states_that_only_results_csv_records(blank_figures):
    """A pruned trial outranks a paused one, which outranks one whose worker was lost."""
    for number in range(3):
        write_run(f"sweep/trial-{number:04d}/seed-0", [1], 9 - number, algo__sigma2=number + 1.0)
    write_sweep_manifest("sweep", ["algo.sigma2"], seeds=[0, 1])
    Path("sweep/results.csv").write_text("trial,state\n2,pruned\n1,paused\n0,interrupted\n")
    write_report("sweep", axes=[])
    trial_names = [row["Trial"] for row in read_table("sweep_sweep_ranking")]
    assert trial_names == ["trial-0002", "trial-0001", "trial-0000"]


def test_defaults_win_if_every_holdout_run_of_challenger_failed(blank_figures):
    write_run("sweep/trial-0000/seed-0", [1], 1)
    write_run("sweep/trial-0001/seed-0", [1], 9, algo__sigma2=0.5)
    write_run("sweep/holdout/trial-0000/seed-1000", [1], 2, seed=1000)
    write_run("sweep/holdout/trial-0001/seed-1000", [], seed=1000, failure="NaN", algo__sigma2=0.5)
    write_sweep_manifest("sweep", ["algo.sigma2"], seeds=[0], tune=True)
    write_report("sweep", axes=[])
    assert "The defaults win, because trial 1 failed on an unseen seed." in read_page()
    assert read_table("sweep_sweep_ranking")[0]["Trial"] == "trial-0000"


def test_directory_without_runs_exits_with_message(capsys):
    Path("empty").mkdir()
    with pytest.raises(SystemExit):
        cli.main(["report", "empty"])
    assert "empty contains no runs" in capsys.readouterr().err


@pytest.mark.parametrize("file_name", ["index.html", "tables/CartPole-v0_summary.csv"])
def test_unrelated_files_are_not_overwritten(file_name, capsys, blank_figures):
    write_run("run", [1], 1)
    Path("site/tables").mkdir(parents=True)
    Path("site", file_name).write_text("user content")
    snapshot = snapshot_directory("site")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["report", "run", "--out", "site"])
    assert f"{file_name} exists and is not part of a report" in capsys.readouterr().err
    assert snapshot_directory("site") == snapshot
