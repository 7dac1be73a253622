# Targets for working on binfeed itself.

test_needs := needs-timm needs-transformers needs-openmmlab needs-opencv needs-openvino needs-litert needs-parquet needs-ray needs-loadgen needs-test
fetch_contracts := $(if $(filter 1,$(PREINSTALLED)),:,$(python) -m tools.fetch_contracts)
in_parallel = $(python) -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder --max-worker-restart 0

setup: $(test_needs) needs-lint needs-gpu ## Install everything, with the GPU's packages where there is a driver
	@$(call takes,)$(fetch_contracts)

test: $(test_needs) ## Run the quick tests
	@$(call takes,ARGS)$(fetch_contracts)
	$(in_parallel) -m "not slow and not integration" $(args)

test-integration: $(test_needs) ## Run those with published weights, OpenMMLab's models, a Ray cluster or pip
	$(call takes,ARGS)$(in_parallel) -m "integration and not slow" $(args)

test-gpu: $(test_needs) needs-gpu ## Run the GPU's tests on a real one. ARGS="-m cuda" leaves TensorRT out
	$(call takes,ARGS)BINFEED_TEST_GPU=1 $(python) -m pytest -m "cuda or gpu" $(args)

test-shipped: $(test_needs) ## Hold every test pipeline that mmaction2 1.x ships against mmaction2 itself. Slow
	$(call takes,ARGS)$(python) -m pytest tests/shipped/check_current.py $(args)

test-legacy: $(test_needs) ## The same for mmaction2 0.24.1, which it installs beside. Slow; needs Python 3.11
	$(call takes,ARGS)$(python) -m tools.legacy_environment
	$(python) -m pytest tests/shipped/check_legacy.py $(args)

test-slow: $(test_needs) ## The slowest tests, and checks at full size. Downloads about 4 GB
	$(call takes,ARGS)$(python) -m tools.ultralytics_environment
	$(python) -m pytest -o "python_files=test_*.py check_*.py" -m slow --ignore tests/shipped --ignore tests/image $(args)

lint: needs-lint ## Check style, types and the direction of imports
	$(call takes,)$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy
	$(bin)lint-imports

speed: needs-timm needs-openmmlab needs-openvino needs-litert needs-parquet needs-test ## Race binfeed against its baselines, on DATA
	$(call run,DATA BINFEED_TEST_DATA OUT ARGS)
