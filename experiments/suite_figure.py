"""Plots `suite.csv` for docs/results/learning.md: python -m experiments.suite_figure"""

from pathlib import Path

import numpy as np

from experiments.suite import HIGH_GAMMA_PPO, STANDARD_TASKS, read_returns
from hybrid_search.analysis.report import plot_style

LABEL_BY_ALGORITHM = {"ppo": "PPO", "adaptive_ppo": "Adaptive PPO", HIGH_GAMMA_PPO: "PPO, γ 0.9999"}
OUTPUT_PATH = Path(__file__).parents[1] / "docs/figures/suite.png"


def main() -> None:
    tasks = {name: task for name, task in STANDARD_TASKS.items() if task.reference_return}
    line_styles = plot_style.assign_line_styles({name: name for name in LABEL_BY_ALGORITHM})
    figure = plot_style.create_figure(8, 1.9)
    legend_handles = {}
    for axes, (task_name, task) in zip(figure.subplots(1, len(tasks)), tasks.items(), strict=True):
        algorithms = [name for name in LABEL_BY_ALGORITHM if len(read_returns(name, task_name))]
        for index, algorithm in enumerate(algorithms):
            returns = read_returns(algorithm, task_name)
            color = line_styles[algorithm].color
            x_positions = index + np.linspace(-0.2, 0.2, len(returns))
            (markers,) = axes.plot(
                x_positions, returns, "o", color=color, markersize=2.5, clip_on=False
            )
            axes.hlines(returns.mean(), index - 0.35, index + 0.35, color=color)
            legend_handles[f"{LABEL_BY_ALGORITHM[algorithm]}: seeds, mean"] = markers
        reference_line = axes.axhline(
            task.reference_return, color="#888888", linestyle="--", linewidth=0.8
        )
        axes.set_title(task_name.partition("-")[0])
        axes.set(xticks=[], xlim=(-0.6, len(algorithms) - 0.4))
        _, y_max = axes.get_ylim()
        axes.set_ylim(0, 1.08 * y_max)
    plot_style.add_legend(figure, legend_handles | {"published, or solved": reference_line})
    OUTPUT_PATH.write_bytes(plot_style.render_figure(figure)["png"])


if __name__ == "__main__":
    with plot_style.use_report_style():
        main()
