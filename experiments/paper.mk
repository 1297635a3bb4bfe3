# The paper's experiments, and classic PPO against RL Zoo: docs/results/paper.md and docs/results/learning.md.

.PHONY: classic grids grids-walker paper paper-cartpole paper-walker paper-long-es
.PHONY: paper-hybrids paper-long-hybrids

classic: install ## Run preset=classic on five envs.
	$(RUN) -m algo=ppo preset=classic env=cartpole_v1,pendulum,acrobot,lunar_lander,bipedal_walker \
		'seed=range(5)' hydra.sweeper.objective=final_return hydra.sweep.dir=results/classic

grids: install ## Search the paper's grids on CartPole.
	for algo in ppo es es_ppo max_ppo alt_ppo; do \
		$(RUN) -cn $${algo}_cartpole hydra.sweep.dir=results/grids/$$algo || exit; \
	done

grids-walker: install ## Search the same grids on BipedalWalker.
	for algo in ppo es es_ppo max_ppo alt_ppo; do \
		$(RUN) -cn $${algo}_bipedal_walker env.backend=envpool stop.max_env_steps=300e3 \
			eval.episodes=1 eval.final_episodes=5 hydra.sweeper.halving=true \
			hydra.sweeper.max_env_steps=4e6 hydra.sweep.dir=results/grids_walker/$$algo || exit; \
	done

ALGORITHMS := -m algo=ppo,es,es_ppo,max_ppo,alt_ppo 'seed=range(5)' preset=paper
REPORT := $(BIN)/hybrid-search report --axis iterations --axis steps --axis seconds

paper: paper-cartpole paper-walker ## Reproduce the paper.

paper-cartpole: install
	$(RUN) $(ALGORITHMS) env=cartpole hydra.sweep.dir=results/paper/cartpole
	$(REPORT) results/paper/cartpole --out results/paper/cartpole-report

paper-walker: install
	$(RUN) $(ALGORITHMS) env=bipedal_walker env.backend=envpool \
		hydra.sweep.dir=results/paper/bipedal_walker
	$(REPORT) results/paper/bipedal_walker --out results/paper/bipedal_walker-report

paper-long-es: install ## Run ES on BipedalWalker for 12M steps.
	$(RUN) -m algo=es 'seed=range(3)' env=bipedal_walker env.backend=envpool \
		stop.max_env_steps=12e6 hydra.sweep.dir=results/paper/long_es
	$(REPORT) results/paper/long_es --out results/paper/long_es-report

paper-hybrids: install ## Record the paper's hybrids on BipedalWalker after 2M steps.
	$(BIN)/python -m experiments.paper_walker 2 es_ppo max_ppo alt_ppo

paper-long-hybrids: install ## Record ES-PPO and MAX-PPO after 20M steps.
	$(BIN)/python -m experiments.paper_walker 20 es_ppo max_ppo
