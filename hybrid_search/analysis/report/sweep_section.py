"""The contents of a sweep's section: its ranking, figures and captions, in order."""

from hybrid_search.analysis.report import sweep_figures
from hybrid_search.analysis.report.importance import compute_param_importances
from hybrid_search.analysis.report.page import BRACKETS_CAPTION, Section
from hybrid_search.analysis.report.sweep_view import SweepView


def _add_trade_off_figures(section: Section, sweep: SweepView) -> None:
    if sweep.objective.secondary:
        section.add_figure(
            "pareto_front",
            "Pareto front",
            sweep_figures.plot_pareto_front(sweep),
            "Each point is a complete trial's mean over its seeds, and the labels are trial "
            "numbers. No feasible trial improves one objective of a trial on the front without "
            "worsening the other.",
        )
    for number, constraint in enumerate(sweep.objective.constraints, 1):
        section.add_figure(
            f"constraint_{number}",
            f"Constraint {constraint}",
            sweep_figures.plot_constraint(sweep, constraint),
            "Each point is a complete trial's mean over its seeds. The dashed line is the limit.",
        )


def fill_sweep_section(section: Section, sweep: SweepView) -> None:
    """Add a sweep's ranking, and those of its figures for which it has data."""
    if sweep.total_steps is not None:
        section.add_paragraph(
            f"The sweep used {sweep.total_steps:,} env steps, evaluation and probing included."
        )
    if sweep.objective.constraints:
        section.add_paragraph(
            "A trial is feasible if its means over seeds satisfy "
            f"{', '.join(map(str, sweep.objective.constraints))}. Feasible trials rank first."
        )
    section.add_table(
        "ranking",
        "Ranking",
        sweep.create_ranking_table(),
        "Trials with a finished run, in the order of results.csv. An incomplete trial was pruned, "
        "failed, or is still running. With steps_to_target, a run that missed the target counts "
        f"as twice the budget. {BRACKETS_CAPTION}",
    )
    if sweep.complete_trials:
        _add_trade_off_figures(section, sweep)
        section.add_figure(
            "best_so_far",
            "Best so far",
            sweep_figures.plot_best_so_far(sweep),
            "Trials are in the order in which they started, each with all of its training steps. "
            "The line follows the highest-ranked trial so far.",
        )
    if sweep.rungs:
        section.add_figure(
            "rungs",
            "Paused and promoted",
            sweep_figures.plot_rungs(sweep),
            "Each trial's first seed. Those that were not paused at a dashed rung were promoted.",
        )
    for optimizer_group in ("optimizer", "es_optimizer"):
        lr_key = f"{optimizer_group}.lr"
        are_both_swept = {"algo.sigma2", lr_key} <= set(sweep.swept_keys)
        if are_both_swept and sweep.get_trials_with_keys("algo.sigma2", lr_key):
            section.add_figure(
                f"heat_map_{optimizer_group}",
                f"σ² × {lr_key}",
                sweep_figures.plot_heat_map(sweep, lr_key, "algo.sigma2"),
                "If other settings were swept too, a cell shows its best trial.",
            )
    importances = compute_param_importances(sweep)
    if importances:
        section.add_figure(
            "importance",
            "Parameter importance",
            sweep_figures.plot_importances(importances),
            "How strongly each setting distinguishes the best trials (PED-ANOVA).",
        )
