# Variables in, one command out. docs/make.md is the manual, and docs/development.md shows how to add a target.

#: DATA          The image folder. Default: data/imagenet/val if it exists, else the sample photos
#: LABELS        A label file for DATA. Default: the labels come from the folders
#: OUT           Where everything is written. Default: out
#: BS            The batch size. Default: 16. bench takes a list, such as 1,8,64, and has its own default
#: RECIPE        For preprocess-images: resnet50 (the default), resnet18, volo or timm:NAME
#: MODEL         An ONNX file or a timm name. Default: the model of the set's recipe, else resnet50.a1_in1k
#: BACKEND       For bench: onnxruntime or torch
#: BATCHES       A batch set. Default for bench: the newest VOLO set in OUT, unless MODEL, DATA or LABELS is given
#: CONFIG        For verify-dataset: an mmpretrain config, as a file or by name
#: ARGS          More options for the target's command, as the shell would read them
#: PYTHON        The interpreter that VENV is made from. Default: python3
#: VENV          The virtual environment that targets install into. Default: .venv
#: PREINSTALLED  Set to 1 to install nothing, and use the commands on the PATH

.DEFAULT_GOAL := help
.PHONY: $(shell sed -n 's/^\([a-z-]*\): .*/\1/p' Makefile)
# Targets share one environment, and a timing needs the machine to itself.
.NOTPARALLEL:
# Exporting would expand them, and a `$` in a path is no Make syntax.
unexport DATA LABELS OUT MODEL BATCHES CONFIG ARGS

# $(call path,VARIABLE,DEFAULT) is one shell word, whatever the value holds. Only ~ is expanded.
quote = '$(subst ','\'',$(1))'
home = $(subst <start>,,$(subst <start>~/,$(value HOME)/,<start>$(1)))
path = $(if $(value $(1)),$(call quote,$(call home,$(value $(1)))),$(2))
option = $(if $(value $(2)),$(1) $(call path,$(2)))
succeeds = $(shell $(1) && echo yes)

out := $(call path,OUT,out)
args := $(value ARGS)
labels := $(call option,--labels,LABELS)
batch_size := $(or $(BS),16)
recipe := $(or $(RECIPE),resnet50)
export_model := $(or $(value MODEL),resnet50.a1_in1k)
file_name = $(call quote,$(subst /,-,$(subst :,-,$(1))))

# A link to a disk that is not mounted is an error to report, not a reason to use the sample photos.
imagenet := data/imagenet/val
real_data := $(or $(value DATA),$(call succeeds,{ test -e $(imagenet) || test -L $(imagenet); }))
data := $(if $(real_data),$(call path,DATA,$(imagenet)),$(out)/sample-data)
needs_data := $(if $(real_data),needs-core,sample-data)

# Looked up late, so that `make preprocess-volo bench` finds the set that it has just written.
manifest := .binfeed/manifest.json
volo_bs = $(if $(value BATCHES)$(value MODEL)$(value DATA)$(labels),,$(shell ls -t $(out)/volo-bs*/$(manifest) \
	2>/dev/null | sed -n 's|.*/volo-bs\([0-9][0-9]*\)/$(manifest)$$|\1|p' | head -n 1))
volo_set = $(if $(volo_bs),$(out)/volo-bs$(volo_bs))
volo_outdated = $(and $(volo_set),$(real_data),$(call succeeds,grep -qs '"demo": true' $(volo_set)/$(manifest)))
bench_set = $(if $(value BATCHES),$(call path,BATCHES),$(volo_set))
bench_needs := $(if $(filter %.onnx %.ONNX,$(lastword $(value MODEL))),needs-core,needs-timm)
verify_needs := $(if $(value CONFIG),needs-openmmlab,$(if $(value BATCHES),needs-core,$(needs_data)))

ifeq ($(PREINSTALLED),1)
bin :=
python := $(call path,PYTHON,python3)
needs-%: ;@:
else
venv := $(call path,VENV,.venv)
bin := $(venv)/bin/
python := $(bin)python
first_python := $(if $(call succeeds,test -x $(python)),$(python),$(call path,PYTHON,python3))
needs-%:
	@$(first_python) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { echo "Error: binfeed needs" \
		"Python 3.11 or newer, and" $(first_python) "is not. Name another: make PYTHON=python3.12 ..." >&2; exit 1; }
	@$(first_python) tools/install.py $(venv) $*
endif

preprocess_volo = $(bin)binfeed preprocess-volo --src $(data) --des $(out)/volo-bs$(1) --batchsize $(1) \
	--label-file $(out)/volo_val_bs$(1).txt $(labels)

bench: $(bench_needs) $(if $(bench_set),,$(needs_data)) ## Measure accuracy and speed
	$(if $(volo_outdated),$(call preprocess_volo,$(volo_bs)))
	$(bin)binfeed bench $(or $(bench_set),$(data) $(labels)) --work-dir $(out) $(call option,--model,MODEL) $(call \
		option,--backend,BACKEND) $(call option,--batch-size,BS) $(args)

preprocess-volo: $(needs_data) ## Write DATA as VOLO's batches in OUT/volo-bsN, with the label file in OUT
	$(call preprocess_volo,$(batch_size)) $(args)

preprocess-images: $(needs_data) $(if $(filter timm:%,$(recipe)),needs-timm) ## Write DATA as batches in OUT/RECIPE-bsN
	$(bin)binfeed preprocess-images $(data) -o $(out)/$(call file_name,$(recipe)-bs$(batch_size)) --recipe $(call \
		quote,$(recipe)) --batch-size $(batch_size) $(labels) $(args)

verify-dataset: $(verify_needs) ## Check CONFIG, else BATCHES, else DATA, and list what is broken in OUT/brokenfiles.log
	@mkdir -p -- $(out)
	$(bin)binfeed verify-dataset $(or $(call path,CONFIG),$(call \
		path,BATCHES),$(data) $(labels)) --out-path $(out)/brokenfiles.log $(args)

export-model: needs-timm ## Export a timm model to OUT/MODEL.onnx
	$(bin)binfeed export-model $(call quote,$(export_model)) -o $(out)/$(call file_name,$(export_model).onnx) $(args)

sample-data: needs-demo ## Write the sample photos to OUT/sample-data
	$(bin)binfeed sample-data -o $(out)/sample-data

setup: needs-timm needs-openmmlab needs-opencv needs-demo needs-lint needs-test ## Install everything that needs no GPU

test: needs-timm needs-openmmlab needs-opencv needs-demo needs-test ## Run the tests
	$(python) -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile $(args)

lint: needs-lint ## Check style, types and the direction of imports
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy
	$(bin)lint-imports

test_photos := $(if $(real_data),,$(if $(value BINFEED_TEST_DATA),$(call path,BINFEED_TEST_DATA)/photos))
speed: needs-timm needs-openmmlab $(if $(test_photos),,$(needs_data)) ## Race binfeed against its baselines, on DATA
	$(python) -m benchmarks --data $(or $(test_photos),$(data)) --work-dir $(out) $(args)

clean: ## Remove the tools' caches and build files. Keeps OUT, VENV and data
	rm -rf build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find benchmarks common scripts tests tools -name __pycache__ -prune -exec rm -rf {} +

help: ## List the targets and variables
	@echo "Targets:"
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-19s%s\n", $$1, $$2 }' Makefile
	@echo "Variables:"
	@sed -n 's/^#: /  /p' Makefile
