# The experiments in docs/results/tuning.md. TASKS="NAME ..." selects from the tasks in experiments/curves.py.

.PHONY: tuning-tables tuning-replay tuning-ablations tuning-live

tuning-tables: install ## Record the learning curves that the replay uses.
	$(BIN)/python -m experiments.curves $(TASKS)

tuning-replay: install ## Compare tuners on the recorded curves.
	$(BIN)/python -m experiments.replay $(TASKS)

tuning-ablations: install ## Replay the tuner with one part removed at a time.
	$(BIN)/python -m experiments.replay --ablations $(TASKS)

tuning-live: install ## Run the tuner for real on four tasks.
	$(BIN)/python -m experiments.live $(or $(TASKS),heating cartpole_ppo cartpole_es acrobot)
