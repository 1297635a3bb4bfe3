"""Errors for invalid and unused settings."""

import pytest
from helpers import compose_settings

from hybrid_search.config.unused_settings import find_unused_settings, get_disabled_schedules
from hybrid_search.errors import ConfigError
from hybrid_search.training.run_envs import bind_envs, open_envs

ADAPTIVE = "algo=adaptive_ppo"
TUNED_PPO = "algo=ppo preset=tuned"

INVALID_COMMANDS = [
    ("algo.sigma2=0", "algo.sigma2=0 is invalid: it must be greater than 0"),
    ("algo.sigma2=nan", "algo.sigma2=nan .* finite"),
    ("optimizer.lr=-1", "optimizer.lr=-1 .* greater than 0"),
    ("algo.population='6'", "algo.population='6' is a string"),
    ("algo.population=2.5", "algo.population=2.5 .* integer"),
    ("algo.population=true", "algo.population=true .* integer"),
    ("algo.shaping=softmax", "algo.shaping=softmax .* 'none', 'zscore', 'rank' or 'robust'"),
    ("algo.population=1 algo.shaping=rank", "algo.population=1 .*shaping=rank.* at least 2"),
    ("algo.mirrored=true", "algo.population=5 is odd.*algo.population=6"),
    ("network.hidden=[4,0]", "network.hidden.1=0"),
    ("network.tied_layers=3", "network.tied_layers=3 exceeds"),
    ("algo=td3", "algo=td3 is unknown. Choose from: adaptive_ppo, alt_ppo, erl, es"),
    ("env=Pong", "env=Pong is unknown.*Gymnasium id with its version"),
    ("preset=fast", "preset=fast is unknown. Choose from: classic, paper, tuned"),
    ("env=gym", "env.id is not set"),
    ("device=tpu", "device=tpu .* 'cpu' or 'cuda'"),
    (f"{TUNED_PPO} stop.max_env_steps=null", "optimizer.schedule=linear needs a budget"),
    (f"{ADAPTIVE} stop.max_env_steps=null", "algo=adaptive_ppo needs a budget"),
    (f"{ADAPTIVE} preset=paper", "algo=adaptive_ppo has no preset=paper. Choose from: tuned"),
    ("eval.every_steps=0", "eval.every_steps=0 is invalid: it must be greater than or equal"),
    ("seeds=3", "seeds=3 has no effect on a single run"),
]
UNKNOWN_SETTING_COMMANDS = [
    ("algo=ppo algo.sigma2=0.1", "algo.sigma2=0.1 would have no effect"),
    ("algo=ppo +algo.sigma2=0.1", "algo.sigma2=0.1 would have no effect"),
    ("algo=es algo.clip=0.1", "algo.clip=0.1 would have no effect"),
    ("algo=max_ppo algo.shaping=rank", "algo.shaping=rank would have no effect"),
    ("algo=es_ppo algo.es_every=2", "algo.es_every=2 would have no effect"),
    ("algo=ppo es_optimizer=adam", "es_optimizer=adam would have no effect"),
    ("algo=es +es_optimizer=adam", "es_optimizer would have no effect"),
    ("optimizer=sgd optimizer.beta1=0.5", "optimizer.beta1=0.5 would have no effect"),
    (f"{ADAPTIVE} +algo.first_gamma=0.9", "first_gamma(=0.9 would have no effect| was removed)"),
]
# The last override of each command is the unused one.
UNUSED_SETTING_COMMANDS = [
    ("algo=es algo.max_fitness_step_fraction=0.1", "algo=es has no learner"),
    ("algo=es algo.strategy=pgpe algo.shaping=rank", "algo.strategy=pgpe has its own rule"),
    ("algo=es algo.strategy=pgpe optimizer.lr=0.1", "algo.strategy=pgpe has its own rule"),
    ("algo=es algo.strategy=pgpe optimizer.momentum=0.5", "algo.strategy=pgpe has its own rule"),
    ("algo.strategy=sep_cma es_optimizer.lr=0.1", "algo.strategy=sep_cma has its own rule"),
    ("algo.strategy=sep_cma es_optimizer.momentum=0.5", "algo.strategy=sep_cma has its own rule"),
    ("algo=max_ppo algo.apply_mean_update=true", "no mean to update"),
    (f"{ADAPTIVE} algo.max_fitness_step_fraction=0.1", "adaptive PPO's phases"),
    (f"{ADAPTIVE} algo.plateau_threshold=null algo.archive_size=9", "plateau_threshold is null"),
    (f"{ADAPTIVE} algo.ppo_budget_fraction=1 algo.sigma2=0.1", "fraction=1 leaves nothing for ES"),
    (f"{ADAPTIVE} algo.sigma2=0.1", "min_ppo_steps=2000000 leaves nothing for ES"),
    (f"{ADAPTIVE} algo.ppo_budget_fraction=0.5", "min_ppo_steps=2000000 gives PPO more"),
    (
        f"{ADAPTIVE} stop.max_env_steps=null stop.max_iterations=9 algo.min_ppo_steps=9",
        "stop.max_env_steps is null",
    ),
    (f"{TUNED_PPO} optimizer.schedule=null algo.min_action_std=0.5", "optimizer.schedule=null"),
    (f"{TUNED_PPO} init_from=source algo.gamma_warmup=0.5", "init_from"),
    ("algo=es network.tied_layers=1", "algo=es has no critic"),
    ("algo=es network.initial_std=0.5", "algo=es never samples actions"),
    ("algo=es network=gru network.bptt_length=4", "algo=es takes no gradients"),
    ("algo=ppo network=mlp network.bptt_length=4", "network.gru_hidden_size is null"),
    ("algo=ppo network=mlp network.encoder_dim=4", "network.gru_hidden_size are null"),
    ("algo=ppo network=gru network.input_gain=0.5", "not a plain MLP"),
    ("algo=ppo network=linear network.activation=elu", "network.hidden is empty"),
    ("stop.target_return=null stop.target_streak=3", "stop.target_return is null"),
    ("eval.every_steps=5 eval.max_interval_steps=9", "eval.every_steps is not auto"),
    ("env.backend=envpool env.reuse_instances=true", "EnvPool builds its own instances"),
]


@pytest.mark.parametrize(("command", "message"), INVALID_COMMANDS + UNKNOWN_SETTING_COMMANDS)
def test_invalid_setting_is_named_in_one_line(command, message):
    with pytest.raises(ConfigError, match=message) as error_info:
        compose_settings(*command.split())
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(("command", "reason"), UNUSED_SETTING_COMMANDS)
def test_override_of_unused_setting_is_rejected_with_the_reason(command, reason):
    overrides = command.split()
    with pytest.raises(ConfigError, match=f"^{overrides[-1]} would have no effect: .*{reason}"):
        compose_settings(*overrides)


def test_unused_setting_may_be_set_by_a_preset_or_turned_off():
    overrides = ["algo=ppo", "preset=tuned", "optimizer.schedule=null"]
    settings = compose_settings(*overrides)
    assert settings.algo.min_action_std
    assert "algo.min_action_std" in find_unused_settings(settings)
    assert compose_settings(*overrides, "algo.min_action_std=null").algo.min_action_std is None


def test_ppo_budget_fraction_is_accepted_together_with_min_ppo_steps():
    settings = compose_settings(ADAPTIVE, "algo.ppo_budget_fraction=0.5", "algo.min_ppo_steps=9e5")
    assert settings.algo.ppo_budget_fraction == 0.5


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (TUNED_PPO, []),
        (f"{TUNED_PPO} init_from=source", ["gamma_warmup"]),
        (f"{TUNED_PPO} optimizer.schedule=null", ["gamma_warmup", "min_action_std"]),
        ("algo=es optimizer.schedule=null", []),
    ],
)
def test_schedules_are_disabled_without_lr_schedule_or_after_warm_start(command, expected):
    assert get_disabled_schedules(compose_settings(*command.split())) == expected


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("network.initial_std=0.3", r"the action space is Discrete\(2\), not a Box"),
        ("algo.reuse_rollouts=100000", "earlier rollouts of this size"),
    ],
)
def test_override_that_the_env_leaves_unused_is_rejected(override, reason):
    settings = compose_settings("algo=ppo", "env=cartpole_v1", override)
    envs = open_envs(settings.env)
    with pytest.raises(ConfigError, match=f"{override} would have no effect: {reason}"):
        bind_envs(envs, settings, [override])
