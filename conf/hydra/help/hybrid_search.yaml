app_name: hybrid-search
header: Trains one policy, runs a sweep over settings, or tunes them.
footer: "`hybrid-search --help` lists the other commands, and --hydra-help lists Hydra's flags."
template: |-
  ${hydra.help.header}

    hybrid-search train algo=es_ppo env=cartpole
    hybrid-search train algo=ppo env=LunarLander-v3 stop.max_env_steps=5e5
    hybrid-search sweep algo=es algo.sigma2=0.1,0.01 optimizer.lr=0.001,0.0025
    hybrid-search sweep -cn es_cartpole
    hybrid-search tune algo=ppo env=Pendulum-v1 hydra.sweeper.timeout=600

  `python -m hybrid_search.run` takes the same arguments, with -m to sweep and -cn tune to tune.

  == Groups (choose with group=option; env also takes any Gymnasium id) ==
  ${config_groups:}

  == Settings that apply to these choices (change with key=value) ==
  ${settings_help:}
  `hybrid-search settings` describes all settings, including those of sweeps.
  ${hydra.help.footer}
