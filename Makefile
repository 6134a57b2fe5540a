PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
WORKERS := -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
# The tests start many processes, and each would compile the source again without cached bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest

DEMO := runs/quickstart
QUESTION := Mia has 47 stamps. Mia buys 8 more. Mia gives away 6. How many stamps does Mia have now?
SCORE := checkpoint=$(DEMO)/export task=word_problems batch_size=1

.PHONY: setup setup-triton demo demo-real test test-slow test-long lint format

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python train.py experiment=quickstart run_dir=$(DEMO)
	@printf '\n%s\n\n' "$(QUESTION)"
	@$(BIN)/python sample.py checkpoint=$(DEMO)/export temperature=0 show=passes --prompt "$(QUESTION)"
	@printf '\nScoring 500 unseen problems, one at a time, in six ways:\n'
	@$(BIN)/python evaluate.py -m $(SCORE) sampler=autoregressive,verified run_dir=$(DEMO)/eval > /dev/null
	@$(BIN)/python evaluate.py -m $(SCORE) refinement_steps=1,2,4,8 run_dir=$(DEMO)/eval > /dev/null
	@echo
	@$(BIN)/mercury report $(DEMO)/eval
	@echo
	@echo "This is a toy task. Its fixed phrasing flatters tokens per pass: real text allows far fewer."
	@echo "Its tiny model flatters tokens per second: a pass costs about the same for 1 token or 16."

demo-real: $(READY)
	@$(BIN)/python examples/same_words_sooner.py

test: $(READY)
	$(PYTEST) $(WORKERS) -m "not slow"

# Triton Inference Server wants numpy 1, so it has an environment of its own.
setup-triton: $(READY)
	$(BIN)/python -m venv .venv/triton
	.venv/triton/bin/pip install --quiet --disable-pip-version-check nvidia-pytriton==0.7.0 "numpy<2"

test-slow: $(READY)
	$(PYTEST) $(WORKERS) -m "slow and not long"

test-long: $(READY)
	$(PYTEST) -m long

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
