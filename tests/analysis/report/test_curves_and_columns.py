"""The report's choice of curves, error bands and table columns."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from written_runs import write_experiment, write_run

from hybrid_search import load_results, write_report
from hybrid_search.analysis.loading.logs import MetricLogs
from hybrid_search.analysis.report import curves
from hybrid_search.errors import ConfigError


def read_table(name):
    with Path(f"report/tables/CartPole-v0_{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def add_logged_metrics(run, values_by_metric):
    path = run.path / "metrics.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    for metric, values in values_by_metric.items():
        for row, value in zip(rows, values, strict=True):
            row[metric] = value
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_runs_with_metrics():
    for seed in range(3):
        info = {"cost": 1, "cost_sum": 10 + seed, "cost_max": 2}
        run = write_run(f"runs/{seed}", [1, 2], 2, "ppo", seed, info=info, optimizer__lr=1e-5)
        metrics = {f"eval_info/{key}": [0, value] for key, value in info.items()}
        metrics |= {"train_info/cost": [1, 1], "value_loss": [3, float("inf")], "entropy": [2, 1]}
        add_logged_metrics(run, metrics | {"multiplier": [0, 4 + seed]})


def list_plotted_metrics(axes_by_figure):
    return [name.removeprefix("metric_") for name in axes_by_figure if name.startswith("metric_")]


def test_mean_curve_ends_with_shortest_run():
    short_run = write_run("runs/a", [0, 10], 10, untrained_return=-4)
    long_run = write_run("runs/b", [10, 30, 99, 99], 99, seed=1)
    logs = MetricLogs([short_run, long_run])
    seed_curves = curves.read_seed_curves(logs, load_results("runs"), "eval_return", "env_steps")
    curve = curves.compute_mean_curve(seed_curves, band=None)
    assert curve.x[[0, -1]].tolist() == [0, 200]
    assert curve.values[[0, -1]].tolist() == [-2, 20]


@pytest.mark.parametrize(
    ("band", "expected_bounds"),
    [
        ("ci", (3 - 4.303 * 7**0.5 / 3**0.5, 3 + 4.303 * 7**0.5 / 3**0.5)),
        ("se", (3 - (7 / 3) ** 0.5, 3 + (7 / 3) ** 0.5)),
        ("std", (3 - 7**0.5, 3 + 7**0.5)),
        ("iqr", (1.5, 4)),
        ("range", (1, 6)),
    ],
)
def test_band_bounds(band, expected_bounds):
    seed_curves = [curves.SeedCurve(np.zeros(1), np.array([y]), "finished") for y in (1, 2, 6)]
    bounds = curves.compute_mean_curve(seed_curves, curves.BANDS[band]).bounds
    assert bounds[:, 0].tolist() == pytest.approx(expected_bounds, abs=1e-3)


def test_default_plots_are_main_info_metrics_custom_metrics_and_diagnostics(axes_by_figure):
    write_runs_with_metrics()
    page = write_report("runs", axes=["steps"]).read_text()
    expected_metrics = ["eval_info/cost_sum", "eval_info/cost", "multiplier", "entropy"]
    assert list_plotted_metrics(axes_by_figure) == expected_metrics
    assert axes_by_figure["metric_multiplier"].lines[0].get_ydata()[-1] == 5
    assert Path("report/figures/CartPole-v0_metric_eval_info_cost_sum.png").exists()
    assert "--plot: eval_info/cost_max, train_info/cost, value_loss." in page


def test_options_choose_plots_band_and_columns(axes_by_figure):
    write_runs_with_metrics()
    columns = ["info.cost_*", "multiplier", "optimizer.lr", "iqm"]
    plots = ["*_loss", "info.cost_sum"]
    write_report("runs", axes=["iterations"], plots=plots, band="range", columns=columns)

    assert list_plotted_metrics(axes_by_figure) == ["value_loss", "eval_info/cost_sum"]
    assert set(axes_by_figure["metric_value_loss"].lines[0].get_ydata()) == {3}
    (band,) = axes_by_figure["metric_eval_info/cost_sum"].collections
    vertices = band.get_paths()[0].vertices
    assert set(vertices[vertices[:, 0] == 2, 1]) == {10, 12}

    (row,) = read_table("summary")
    cells = {header: cell for header, cell in row.items() if not header.endswith(("low", "high"))}
    assert list(cells.items()) == [
        ("Configuration", "ppo"),
        ("cost_max", "2.0"),
        ("cost_sum", "11.0"),
        ("multiplier", "5.0"),
        ("optimizer.lr", "1e-05"),
        ("IQM", "2.0"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plots": "multiplyer"}, "'entropy', 'multiplier'. Did you mean 'multiplier'?"),
        ({"columns": "info.cots"}, "unknown column 'info.cots'. Choose from 'finished'.*'entropy'"),
        ({"band": "sem"}, "unknown band 'sem'. Choose from 'ci', 'se', 'std'"),
    ],
)
def test_unknown_name_lists_the_available_ones(options, message):
    write_runs_with_metrics()
    with pytest.raises(ConfigError, match=message):
        write_report("runs", **options)
    assert not Path("report").exists()


@pytest.mark.parametrize(
    ("configuration_count", "band", "expected_band_count"),
    [(3, "ci", 3), (3, "none", 0), (7, "std", 2), (10, "se", 2)],
)
def test_only_few_bands_overlap(configuration_count, band, expected_band_count, axes_by_figure):
    write_experiment("runs", np.linspace(50, 200, configuration_count), seed_count=3)
    write_report("runs", axes=["steps"], band=band)
    axes = axes_by_figure["comparison_steps"]
    assert len(axes.lines) == configuration_count
    assert len(axes.collections) == expected_band_count
    assert len({line.get_color() for line in axes.lines}) == min(configuration_count, 9)
    assert ("ranking_1" in axes_by_figure) == (configuration_count > 8)


@pytest.mark.parametrize(("drop_index", "is_visible"), [(0, False), (15, True)])
def test_return_axis_ignores_only_an_early_drop(drop_index, is_visible, axes_by_figure):
    returns = [10] * 20
    returns[drop_index] = -1000
    write_run("run", returns, 10)
    write_report("run", axes=["steps"])
    lower_limit, _ = axes_by_figure["comparison_steps"].get_ylim()
    assert lower_limit < 0
    assert (lower_limit < -500) == is_visible
