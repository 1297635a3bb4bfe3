"""A custom loss: hybrid-search train algo=kl_ppo env=pendulum"""

from pydantic import Field

from hybrid_search import Algorithm, register
from hybrid_search.engine.losses import ppo_loss
from hybrid_search.settings.algo import RefineSettings


class KlSettings(RefineSettings):
    kl_coef: float = Field(ge=0, description="The weight of the KL penalty.")


def compute_penalized_loss(batch, output, settings):
    log_ratio = output.log_probability - batch.log_probability
    approx_kl = output.ratio - 1 - log_ratio
    return ppo_loss(batch, output, settings) + settings.kl_coef * approx_kl


@register("kl_ppo")
class KlPpo(Algorithm):
    """PPO with a penalty on the KL divergence in addition to its clipping."""

    Settings = KlSettings

    def setup(self):
        self.learner = self.operators.refiner(self.settings, members=1, loss=compute_penalized_loss)

    def iterate(self, params):
        return self.learner.train(params)
