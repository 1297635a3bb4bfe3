# The experiments behind docs/results/. Run them from the repository root, as in
# `make -f experiments/Makefile suite`. Each one resumes after an interruption.
include Makefile

.PHONY: sac suite suite-figures false-claims cloning

suite: $(THIRD_PARTY)/.installed ## Run every algorithm on the standard tasks. ONLY="NAME ..." selects some.
	$(THIRD_PARTY)/bin/python -m experiments.suite $(ONLY)
	$(THIRD_PARTY)/bin/python -m experiments.suite table

sac: $(THIRD_PARTY)/.installed ## Run SAC on the MuJoCo tasks. ONLY="NAME ... KEY=VALUE ..." selects some.
	$(THIRD_PARTY)/bin/python -m experiments.sac $(ONLY)
	$(THIRD_PARTY)/bin/python -m experiments.sac table

# The walker is trained here, since `suite` skips recorded runs.
GIF_FILTER := 'fps=20,scale=300:-1,split[a][b];[a]palettegen=24[p];[b][p]paletteuse=dither=none'
suite-figures: install ## Draw the suite's figure and the walker's animation.
	$(BIN)/python -m experiments.suite_figure
	$(BIN)/python -c 'from experiments.suite import train_seed; train_seed("adaptive_ppo", "BipedalWalker-v3", "0")'
	$(BIN)/hybrid-search play results/suite/BipedalWalker-v3/adaptive_ppo/seed-0 --video results/walker.mp4
	$$($(BIN)/python -c 'import imageio_ffmpeg as i; print(i.get_ffmpeg_exe())') -y -v error \
		-ss 2 -t 5 -i results/walker.mp4 -filter_complex $(GIF_FILTER) docs/figures/walker.gif

false-claims: install ## Measure how often the report claims a difference that does not exist.
	$(BIN)/python -m experiments.false_claims

SB3_TEACHER := results/cloning/sb3_pendulum.zip
$(SB3_TEACHER): | $(THIRD_PARTY)/.installed
	$(THIRD_PARTY)/bin/python -m experiments.cloning_teachers

cloning: $(SB3_TEACHER) ## Compare training from a cloned teacher with training from scratch. ONLY="VARIANT ..." selects some.
	$(THIRD_PARTY)/bin/python -m experiments.cloning $(ONLY)
	$(THIRD_PARTY)/bin/python -m experiments.cloning table

include experiments/paper.mk experiments/adaptive.mk experiments/networks.mk experiments/tuning.mk \
	experiments/callbacks.mk experiments/exploration.mk
