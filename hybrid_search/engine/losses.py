"""What a custom PPO loss imports. The implementation is in `hybrid_search.learners.ppo`."""

from hybrid_search.learners.ppo.batch import Batch
from hybrid_search.learners.ppo.loss import LossFunction, PolicyOutput, ppo_loss

__all__ = ["Batch", "LossFunction", "PolicyOutput", "ppo_loss"]
