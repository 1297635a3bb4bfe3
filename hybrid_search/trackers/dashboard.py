"""Creates a W&B workspace with panels for the runs that `tracker=wandb` logs."""

from types import ModuleType
from typing import Any

import wandb

from hybrid_search._utils.imports import import_extra
from hybrid_search.errors import ConfigError, HybridSearchError
from hybrid_search.trackers.metric_names import STEP_METRIC, get_tracker_name
from hybrid_search.trackers.wandb import (
    DEFAULT_PROJECT,
    WANDB_ERRORS,
    check_api_key,
    is_online,
    load_user_settings,
    validate_names,
)

# A saved view is never overwritten, so this name must change whenever the metrics' names do.
_VIEW_NAME = "nw-hybridsearchgrouped-v"
_METRICS_BY_SECTION = {
    "Returns by algorithm": ("eval_return", "train_return", "population_mean"),
    "PPO": (
        "policy_loss",
        "value_loss",
        "entropy",
        "approx_kl",
        "clip_fraction",
        "explained_variance",
        "lr",
    ),
    "ES": ("population_std", "population_min", "population_max", "es_step_norm", "es_lr"),
}


def _create_curve_panel(panel_api: ModuleType, metric: str) -> Any:
    name = get_tracker_name(metric)
    return panel_api.LinePlot(
        title=name, x=STEP_METRIC, y=[name], groupby_aggfunc="mean", groupby_rangefunc="stddev"
    )


def _create_info_panels(panel_api: ModuleType) -> list[Any]:
    return [
        panel_api.LinePlot(title=f"{prefix}/*", x=STEP_METRIC, metric_regex=f"^{prefix}/.+")
        for prefix in map(get_tracker_name, ("eval_info", "train_info"))
    ]


def _create_rung_panels(panel_api: ModuleType) -> list[Any]:
    rung = panel_api.SummaryMetric("rung")
    rung_return = panel_api.SummaryMetric("rung_return")
    final_return = panel_api.SummaryMetric("final_return")
    return [
        panel_api.ScatterPlot(title="return at the latest rung", x=rung, y=rung_return),
        panel_api.ScatterPlot(
            title="final return against return at the rung", x=rung_return, y=final_return
        ),
    ]


def _create_sweep_panels(panel_api: ModuleType) -> list[Any]:
    final_return = panel_api.SummaryMetric("final_return")
    columns = [
        panel_api.ParallelCoordinatesPlotColumn(panel_api.Config(key), log=True)
        for key in ("algo.sigma2", "optimizer.lr")
    ]
    columns.append(panel_api.ParallelCoordinatesPlotColumn(final_return))
    return [
        panel_api.ParallelCoordinatesPlot(title="σ² and learning rate", columns=columns),
        panel_api.BarPlot(title="final_return", metrics=[final_return]),
    ]


def build_workspace(project: str, entity: str) -> Any:
    """Return an unsaved `wandb_workspaces` workspace that groups runs by env and algorithm.

    Raises:
        ConfigError: If the `dashboard` extra is not installed.
    """
    workspace_api = import_extra("wandb_workspaces.workspaces", "dashboard", "The dashboard")
    panel_api = import_extra("wandb_workspaces.reports.v2", "dashboard", "The dashboard")
    panels_by_section = {
        name: [_create_curve_panel(panel_api, metric) for metric in metrics]
        for name, metrics in _METRICS_BY_SECTION.items()
    }
    panels_by_section["Episode info"] = _create_info_panels(panel_api)
    panels_by_section["Rungs"] = _create_rung_panels(panel_api)
    panels_by_section["Sweeps"] = _create_sweep_panels(panel_api)
    return workspace_api.Workspace(
        entity=entity,
        project=project,
        name="hybrid-search",
        sections=[
            workspace_api.Section(name=name, panels=panels, is_open=True)
            for name, panels in panels_by_section.items()
        ],
        settings=workspace_api.WorkspaceSettings(x_axis=STEP_METRIC),
        runset_settings=workspace_api.RunsetSettings(
            groupby=[workspace_api.Config("env.id"), workspace_api.Config("algo.name")]
        ),
    )


def create_dashboard(project: str | None, entity: str | None) -> str:
    """Save the workspace in W&B, unless it exists, so that the user's changes are preserved.

    Args:
        project: The W&B project. The default is `WANDB_PROJECT`, or else `hybrid-search`.
        entity: The W&B entity. The default is `WANDB_ENTITY`, or else the account's default.

    Returns:
        The workspace's URL.

    Raises:
        ConfigError: If W&B is offline, has no API key, or has no entity to use.
        HybridSearchError: If the service returns an error.
    """
    if not is_online():
        raise ConfigError(
            "W&B is offline, and a workspace is stored on its service. "
            "Unset WANDB_MODE, or run `wandb online`."
        )
    validate_names(project)
    check_api_key()
    user_settings = load_user_settings()
    try:
        entity = entity or user_settings.entity or wandb.Api().default_entity
        if not entity:
            raise ConfigError("your W&B account has no default entity. Add --entity NAME.")
        workspace = build_workspace(project or user_settings.project or DEFAULT_PROJECT, entity)
        # The library would otherwise generate a new view name for each call.
        workspace._internal_name = _VIEW_NAME
        try:
            return workspace.from_url(workspace.url).url
        except ValueError:
            return workspace.save().url
    except WANDB_ERRORS as error:
        raise HybridSearchError(f"W&B did not save the workspace: {error}") from None
