# The results in docs/results/deceptive.md, docs/results/defaults.md and the last section of docs/results/paper.md. Settings are tuned on seeds from 100.
# Seeds 0-9 also influenced the design of novelty search, so adaptive PPO is reported on seeds from 10.

ADAPTIVE := results/adaptive
OBJECTIVE := hydra.sweeper.objective=final_return
SWEEP := $(RUN) -m $(OBJECTIVE)
TEN_SEEDS := 'seed=range(10)'
UNSEEN_SEEDS := 'seed=range(10,20)'

PARTS := deceptive ablation population epochs
.PHONY: adaptive adaptive-report $(PARTS:%=adaptive-%)

adaptive: $(PARTS:%=adaptive-%) adaptive-report ## Run adaptive PPO and its baselines on the deceptive tasks.

.PHONY: defaults
defaults: $(THIRD_PARTY)/.installed ## Compare the defaults for small budgets with PPO. ONLY="NAME ..." selects some.
	$(THIRD_PARTY)/bin/python -m experiments.defaults $(ONLY)
	$(THIRD_PARTY)/bin/python -m experiments.defaults table

adaptive-report: install
	for part in $(ADAPTIVE)/*/; do \
		$(BIN)/hybrid-search report $$part --out results/adaptive-reports/$$(basename $$part) || exit; \
	done

# Each baseline tries six settings on a task's middle difficulty, and the best runs on all three.
BASELINES := ppo es es_ppo max_ppo alt_ppo
GRID_ppo := optimizer.lr=1e-3,3e-4 algo.entropy_coef=0.0,0.01,0.1
GRID_es := optimizer.lr=0.03,0.1 algo.sigma2=0.01,0.1,1.0
GRID_es_ppo := es_optimizer.lr=0.03,0.1 algo.sigma2=0.01,0.1,1.0
GRID_max_ppo := algo.ppo_iterations=3,1 algo.sigma2=1e-4,0.01,0.1
GRID_alt_ppo := es_optimizer.lr=2e-3,0.03 algo.sigma2=4e-4,0.01,0.1

# PPO and ES have preset=classic. The hybrids have classic PPO's values and those given here.
BASELINE_ppo := preset=classic
BASELINE_es := preset=classic
HYBRID := preset=tuned algo.batch_size=128 algo.epochs=10 algo.gamma=0.99 algo.gae_lambda=0.95 \
	optimizer.lr=1e-3 algo.reuse_rollouts=null algo.max_clip_fraction=null algo.gamma_warmup=null \
	algo.lambda_warmup_steps=null algo.max_fitness_step_fraction=null network.input_gain=null \
	network.critic_width=null network.critic_activation=null
BASELINE_es_ppo := $(HYBRID) algo.population=8 algo.num_envs=2 algo.keep_optimizer_state=false \
	algo.apply_mean_update=false
BASELINE_max_ppo := $(HYBRID) algo.population=4 algo.num_envs=8
BASELINE_alt_ppo := $(HYBRID) algo.population=8
# Only u_wall has continuous actions, to which these apply.
CONTINUOUS_HYBRID := algo.min_action_std=null algo.bound_coef=null network.initial_std=1.0
ACTIONS_u_wall_es_ppo := $(CONTINUOUS_HYBRID)
ACTIONS_u_wall_max_ppo := $(CONTINUOUS_HYBRID)
ACTIONS_u_wall_alt_ppo := $(CONTINUOUS_HYBRID)

DECEPTIVE_TASKS := u_wall deep_sea mountain_car
LEVELS_u_wall := env.kwargs.depth=0,4,8
LEVELS_deep_sea := env.kwargs.size=8,14,20
BUDGET := stop.max_env_steps=200e3

define baseline
$(SWEEP) algo=$(1) env=$(2) $(BASELINE_$(1)) $(ACTIONS_$(2)_$(1)) $(BUDGET) $(GRID_$(1)) \
	seed=100,101 hydra.sweep.dir=results/adaptive-tuning/$(2)/$(1)
$(RUN) -cn results/adaptive-tuning/$(2)/$(1)/best.yaml -m $(OBJECTIVE) $(LEVELS_$(2)) $(TEN_SEEDS) \
	hydra.sweep.dir=$(ADAPTIVE)/$(2)/$(1)

endef

adaptive-deceptive: $(DECEPTIVE_TASKS:%=deceptive-%) $(DECEPTIVE_TASKS:%=baselines-%)

deceptive-%: install
	$(SWEEP) algo=adaptive_ppo env=$* $(BUDGET) $(LEVELS_$*) $(UNSEEN_SEEDS) \
		hydra.sweep.dir=$(ADAPTIVE)/$*/adaptive_ppo

baselines-%: install
	$(foreach algo,$(BASELINES),$(call baseline,$(algo),$*))

WITHOUT_novelty := algo.plateau_threshold=null
WITHOUT_archive := algo.archive_size=1

adaptive-ablation: without-novelty without-archive without-roll-back

# Ten seeds are too few to show this effect.
without-roll-back: install
	$(SWEEP) algo=adaptive_ppo env=u_wall,deep_sea $(BUDGET) algo.roll_back=true,false \
		'seed=range(10,50)' hydra.sweep.dir=$(ADAPTIVE)/ablation/roll_back

without-%: install
	$(SWEEP) algo=adaptive_ppo env=u_wall,deep_sea $(BUDGET) $(WITHOUT_$*) $(UNSEEN_SEEDS) \
		hydra.sweep.dir=$(ADAPTIVE)/ablation/$*

adaptive-population: install
	$(RUN) -m algo=es_ppo,max_ppo env=cartpole algo.population=5,20,50 $(TEN_SEEDS) \
		hydra.sweep.dir=$(ADAPTIVE)/population

adaptive-epochs: install
	$(RUN) -m algo=ppo env=cartpole algo.epochs=1,3,10 stop.target_return=null \
		stop.max_iterations=400 $(TEN_SEEDS) hydra.sweep.dir=$(ADAPTIVE)/epochs
