# The results in docs/results/callbacks.md.

.PHONY: lagrangian

lagrangian: install ## Compare the Lagrangian example with fixed penalty weights.
	$(BIN)/python -m experiments.lagrangian
