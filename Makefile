PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.installed
# INSTALLER=uv installs several times faster, but ignores pip's configuration files.
INSTALLER ?= pip
# QUICK=1 shortens a study; ARGS="..." is passed to its command.
STUDY = $(if $(QUICK),--quick) $(ARGS)

.PHONY: help demo test lint docs data table1 table2 table3 curves figures poster posterior train fine-tuning baselines bench gpu-check quality family

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z].*## / {printf "  %-22s %s\n", $$1, $$2}' Makefile

$(READY): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
ifeq ($(INSTALLER),uv)
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python .venv --constraint constraints.txt --editable '.[dev]'
else
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
endif
	touch $@

demo: $(READY) ## Recover a built-in image from simulated measurements
	$(BIN)/speckle-run $(ARGS)

test: $(READY) ## Run the tests
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --dist worksteal --numprocesses auto --maxprocesses 8 $(ARGS)

lint: $(READY) ## Run ruff, import-linter and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

docs: $(READY) ## Build the manual and the API reference in build/site
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[docs]'
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/site
	cp build/site/README.html build/site/index.html

data: $(READY) ## Download the benchmark and training data into $SPECKLE_DATA or the user's cache
	$(BIN)/speckle-data $(ARGS)

table1 table2 table3: $(READY) ## Reproduce a table of the paper (resumable; QUICK=1)
	$(BIN)/python scripts/tables.py $(subst table,,$@) $(STUDY)

curves: $(READY) ## Reproduce the paper's Figures 2 and 9 (resumable; QUICK=1)
	$(BIN)/python scripts/curves.py $(STUDY)

figures: $(READY) ## Reproduce the paper's image figures (resumable; QUICK=1)
	$(BIN)/python scripts/figures.py $(STUDY)

poster: $(READY) ## Reproduce the poster's figures and compare the u step methods (QUICK=1)
	$(BIN)/python scripts/poster.py $(STUDY)

posterior: $(READY) ## Check the posterior sampler of bcd and bcd_log (QUICK=1)
	$(BIN)/python scripts/posterior.py $(STUDY)

train: $(READY) ## Train the noise estimator and the despeckler (resumable)
	$(BIN)/speckle-train network=estimator output=results/estimator_start $(ARGS)
	$(BIN)/speckle-train network=estimator output=results/estimator_continued \
		start=results/estimator_start/weights.safetensors steps=4000 learning_rate=5e-4 $(ARGS)
	$(BIN)/speckle-train network=estimator output=results/estimator_refined \
		start=results/estimator_continued/weights.safetensors steps=1100 batch=16 learning_rate=3e-4 seed=1 $(ARGS)
	$(BIN)/speckle-train network=estimator output=results/estimator \
		start=results/estimator_refined/weights.safetensors steps=2000 batch=16 learning_rate=3e-4 seed=2 $(ARGS)
	$(BIN)/speckle-train output=results/despeckler_start $(ARGS)
	$(BIN)/speckle-train output=results/despeckler_continued \
		start=results/despeckler_start/weights.safetensors steps=24000 batch=24 seed=1 $(ARGS)
	$(BIN)/speckle-train output=results/despeckler_refined \
		start=results/despeckler_continued/weights.safetensors steps=4000 learning_rate=1.5e-4 seed=2 $(ARGS)
	$(BIN)/speckle-train output=results/despeckler \
		start=results/despeckler_refined/weights.safetensors steps=2700 batch=24 learning_rate=1.5e-4 seed=3 $(ARGS)

fine-tuning: $(READY) ## Fine-tune on a simulated sensor without a ground truth, and score it (QUICK=1)
	$(BIN)/python scripts/fine_tuning.py $(STUDY)

# $(call baseline,DIRECTORY,ARGUMENTS[,DIRECTORY OF THE INITIAL WEIGHTS])
baseline = $(BIN)/speckle-train output=results/baselines/$(1) $(2) \
	$(if $(3),start=results/baselines/$(3)/weights.safetensors) $(ARGS)
PRETRAIN := task=ormm task.block=16
FINE_TUNE := task=ormm steps=600 learning_rate=1.5e-4 checkpoint_every=200

# Blocks of 16 x 16 pixels cost ISTANet a quarter as much, so it is pretrained on those.
baselines: $(READY) ## Train the paper's DnCNN and ISTANet baselines (resumable)
	$(call baseline,istanet_small,network=istanet $(PRETRAIN) steps=4000)
	$(call baseline,istanet_ormm50,network=istanet $(FINE_TUNE),istanet_small)
	$(call baseline,istanet_ormm25,network=istanet task=ormm task.rate=0.25,istanet_small)
	$(call baseline,istanet_plus_small,network=istanet_plus $(PRETRAIN),istanet_small)
	$(call baseline,istanet_plus_ormm50,network=istanet_plus $(FINE_TUNE),istanet_plus_small)
	$(call baseline,istanet_plus_ormm25,network=istanet_plus task=ormm task.rate=0.25,istanet_plus_small)
	$(call baseline,dncnn_ormm50,network=dncnn task=ormm)
	$(call baseline,dncnn_ormm25,network=dncnn task=ormm task.rate=0.25 steps=1000,dncnn_ormm50)
	$(call baseline,dncnn_brmm,network=dncnn task=brmm steps=1000,dncnn_ormm50)

bench: $(READY) ## Measure speed and memory (QUICK=1; ARGS="--only dip peers")
	$(BIN)/python scripts/bench.py $(STUDY)

gpu-check: $(READY) ## Compare CUDA with the CPU for every task and solver (QUICK=1; ARGS="--only dip")
	$(BIN)/python scripts/gpu_check.py $(STUDY)

quality: $(READY) ## Score the solvers on test images and real scenes (resumable; QUICK=1)
	$(BIN)/python scripts/quality.py $(STUDY)

family: $(READY) ## Score the default solvers on 100 random problems of each task
	$(BIN)/python scripts/family.py $(ARGS)
