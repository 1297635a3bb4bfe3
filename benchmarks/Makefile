# The benchmarks behind docs/results/speed.md. Run them from the repository root, on an idle machine,
# as in `make -f benchmarks/Makefile bench`. ONLY=NAME,... selects rows.
include Makefile

PEERS := .venv-peers
SELECTION := $(if $(ONLY),--only $(ONLY))

.PHONY: bench bench-sac bench-return bench-networks bench-gpu bench-paths bench-scaling \
	bench-profile bench-sweeps bench-cluster bench-install

$(PEERS)/.installed: benchmarks/peers.txt constraints.txt | $(PEERS)/bin/python $(UV)
	$(UV) pip install --python $(PEERS) -c constraints.txt -r benchmarks/peers.txt
	touch $@

bench: install $(PEERS)/.installed ## Compare steps per second with other libraries.
	$(UV) pip install --quiet --python $(VENV) "$$(grep ^mujoco benchmarks/peers.txt)"
	$(BIN)/python -m benchmarks.compare --peers $(PEERS)/bin/python $(SELECTION)

bench-sac: install $(PEERS)/.installed ## Compare SAC's steps per second with other libraries.
	$(UV) pip install --quiet --python $(VENV) "$$(grep ^mujoco benchmarks/peers.txt)"
	$(BIN)/python -m benchmarks.compare --peers $(PEERS)/bin/python --kind sac $(SELECTION)

bench-return: install $(PEERS)/.installed ## Compare the time to a target return.
	$(BIN)/python -m benchmarks.to_return $(PEERS)/bin/python

bench-networks: $(THIRD_PARTY)/.installed ## Compare the CNN and the GRU with Stable-Baselines3's.
	$(THIRD_PARTY)/bin/python -m benchmarks.compare --peers $(THIRD_PARTY)/bin/python \
		--kind networks $(SELECTION)

bench-gpu: $(THIRD_PARTY)/.installed ## Compare with other libraries on a GPU.
	$(THIRD_PARTY)/bin/python -m benchmarks.compare --peers $(THIRD_PARTY)/bin/python \
		--kind gpu $(SELECTION)

bench-paths: install ## Time the commands and the Python API.
	$(BIN)/python -m benchmarks.paths $(ONLY)

bench-scaling: install ## Measure how time and memory grow with the size of a job.
	$(BIN)/python -m benchmarks.scaling

bench-profile: install ## Show how an iteration's time is divided.
	$(BIN)/python -m benchmarks.breakdown

bench-sweeps: install ## Measure the overhead of sweeps.
	$(BIN)/python -m benchmarks.sweeps

bench-cluster: install ## Measure one run on a Dask cluster.
	$(BIN)/python -m benchmarks.cluster $(ONLY)

bench-install: ## Time `make run` in a new clone with empty caches. ONLY="REVISION ..." selects commits.
	python3 -m benchmarks.first_run $(or $(ONLY),HEAD)
