# The experiments in docs/results/exploration.md.

.PHONY: exploration exploration-ablations

exploration: $(THIRD_PARTY)/.installed ## Run the hard-exploration suite. ONLY="NAME ..." selects arms, tasks or seeds.
	$(THIRD_PARTY)/bin/python -m experiments.exploration $(ONLY)
	$(THIRD_PARTY)/bin/python -m experiments.exploration table

exploration-ablations: $(THIRD_PARTY)/.installed ## Remove one part of ERL at a time, and check it on two dense tasks.
	$(THIRD_PARTY)/bin/python -m experiments.exploration mountain_car u_wall u_maze 101 102 \
		erl erl_without_novelty erl_without_es erl_without_updates
	$(THIRD_PARTY)/bin/python -m experiments.exploration half_cheetah hopper 0 1 erl sac erl_without_yielding
	$(THIRD_PARTY)/bin/python -m experiments.exploration table
