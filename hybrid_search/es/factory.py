"""The strategies that `algo.strategy` can name."""

from hybrid_search.es.ars import Ars
from hybrid_search.es.base import Strategy
from hybrid_search.es.open_es import OpenEs
from hybrid_search.es.pgpe import Pgpe
from hybrid_search.es.sep_cma import SeparableCma
from hybrid_search.runtime.context import RunContext
from hybrid_search.settings.algo import RecombineSettings
from hybrid_search.settings.optimizer import OptimizerSettings

STRATEGIES: dict[str | None, type[Strategy]] = {
    None: OpenEs,
    "ars": Ars,
    "pgpe": Pgpe,
    "sep_cma": SeparableCma,
}


def create_strategy(
    context: RunContext, settings: RecombineSettings, optimizer_settings: OptimizerSettings
) -> Strategy:
    """Instantiate the strategy that `settings.strategy` names."""
    return STRATEGIES[settings.strategy](context, settings, optimizer_settings)
