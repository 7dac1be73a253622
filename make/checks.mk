# Targets for working on binfeed itself.

test_needs := needs-timm needs-openmmlab needs-opencv needs-demo needs-ray needs-test
fetch_contracts := $(if $(filter 1,$(PREINSTALLED)),:,$(python) tools/fetch_contracts.py)

setup: $(test_needs) needs-lint ## Install everything that needs no GPU
	@$(fetch_contracts)

test: $(test_needs) ## Run the tests
	@$(fetch_contracts)
	$(python) -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile --max-worker-restart 0 $(args)

test-gpu: needs-tensorrt $(test_needs) ## Run the GPU's tests on a real one
	BINFEED_TEST_GPU=1 $(python) -m pytest -m gpu $(args)

test-shipped: $(test_needs) ## Hold every test pipeline that mmaction2 1.x ships against mmaction2 itself. Slow
	$(python) -m pytest tests/shipped/check_current.py $(args)

test-legacy: $(test_needs) ## The same for mmaction2 0.24.1, which it installs beside. Slow; needs Python 3.11
	$(python) tools/legacy_environment.py
	$(python) -m pytest tests/shipped/check_legacy.py $(args)

lint: needs-lint ## Check style, types and the direction of imports
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy
	$(bin)lint-imports

test_photos := $(if $(real_data),,$(if $(value BINFEED_TEST_DATA),$(call path,BINFEED_TEST_DATA)/photos))
speed: needs-timm needs-openmmlab $(if $(test_photos),,$(needs_data)) ## Race binfeed against its baselines, on DATA
	$(python) -m benchmarks --data $(or $(test_photos),$(data)) --work-dir $(out) $(args)
