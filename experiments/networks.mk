# The results in docs/results/networks.md. The networks' defaults were chosen on seeds from 100.

.PHONY: networks networks-small networks-minatar networks-pong

NETWORKS := $(THIRD_PARTY)/bin/python -m hybrid_search.run -m algo=ppo preset=classic \
	eval.max_interval_steps=null hydra.sweeper.objective=final_return
TASK_MODULE := experiments.tasks

networks: networks-small networks-minatar networks-pong ## Train the GRU and the CNN on other projects' envs.
	$(THIRD_PARTY)/bin/python -m experiments.tabulate results/networks > experiments/networks.csv

networks-small: $(THIRD_PARTY)/.installed
	$(NETWORKS) env.id=$(TASK_MODULE):CartPoleNoVel-v0,$(TASK_MODULE):PendulumNoVel-v0 network=gru,mlp \
		stop.max_env_steps=1e5 'seed=range(5)' hydra.sweep.dir=results/networks/recurrent
	$(NETWORKS) env.id=$(TASK_MODULE):DoorKey-v0 stop.max_env_steps=1e5 'seed=range(5)' \
		hydra.sweep.dir=results/networks/door_key

networks-minatar: $(THIRD_PARTY)/.installed
	$(NETWORKS) env.id=$(TASK_MODULE):MinAtarBreakout-v0,$(TASK_MODULE):MinAtarSpaceInvaders-v0 \
		stop.max_env_steps=5e6 'seed=range(3)' hydra.sweep.dir=results/networks/minatar

networks-pong: $(THIRD_PARTY)/.installed
	$(THIRD_PARTY)/bin/python -m hybrid_search.run algo=ppo env.id=$(TASK_MODULE):StackedPong-v0 \
		stop.max_env_steps=1e6 stop.target_return=18 stop.target_streak=3 eval.max_interval_steps=null \
		eval.episodes=1 eval.final_episodes=30 hydra.run.dir=results/networks/pong
