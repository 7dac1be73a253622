# Variables in, one command out. docs/make.md is the manual, and docs/development.md shows how to add a target.

#: DATA          The folder of images or videos, or CIFAR. Default: data/imagenet/val if it exists, else the sample photos
#: LABELS        A label file for DATA. Default: the labels come from the folders
#: OUT           Where everything is written. Default: out
#: BS            The batch size. Default: 16. bench, validate and build-engine take a list, such as 1,8,64, and have their own default
#: RECIPE        resnet50 (the default), resnet18, volo, cifar10, cifar100, mlperf-resnet50, ck-resnet, ck-mobilenet or timm:NAME
#: MODEL         An ONNX file, an engine or a timm name. Default: the model of the set's recipe, else resnet50.a1_in1k
#: BACKEND       For bench, bench-ck and validate: tensorrt, onnxruntime or torch
#: BATCHES       A batch set to bench, validate, score, verify, inspect or rebatch. Default for bench: the newest VOLO set in OUT, unless MODEL, DATA or LABELS is given
#: CONFIG        An mmaction2 or mmpretrain config, as a file or by name: the data to verify or preprocess, or the model
#: OUTPUTS       For score: what another tool wrote for BATCHES
#: A             For compare: the reference run
#: B             For compare: the run to judge
#: ARGS          More options for the target's command, as the shell would read them
#: PYTHON        The interpreter that VENV is made from. Default: python3
#: VENV          The virtual environment that targets install into. Default: .venv
#: PREINSTALLED  Set to 1 to install nothing, and use the commands on the PATH
#: DOCKER        Set to 1 to run the target in the image
#: DOCKER_IMAGE  The image's name. Default: binfeed, built when first needed
#: DOCKER_GPUS   The GPUs for the image: all, none or device=N. Default: all, for targets that use one
#: DOCKER_ARGS   More options for `docker run`, as the shell would read them

# Variables that name something to read. DOCKER=1 mounts them read-only.
input_paths := DATA LABELS MODEL BATCHES CONFIG OUTPUTS A B
# Targets that can use a GPU. DOCKER=1 gives them the host's.
gpu_targets := bench bench-ck build-engine validate test-gpu docker-shell

makefiles := Makefile $(wildcard make/*.mk)
targets_of = $(shell sed -n 's/^\([a-z-]*\): .*/\1/p' $(1))

.DEFAULT_GOAL := help
.PHONY: $(call targets_of,$(makefiles))
# Targets share one environment, and a timing needs the machine to itself.
.NOTPARALLEL:
# Exporting would expand them, and a `$` in a path is no Make syntax.
unexport $(input_paths) OUT ARGS DOCKER_ARGS

# $(call path,VARIABLE,DEFAULT) is one shell word, whatever the value holds. Only ~ is expanded.
quote = '$(subst ','\'',$(1))'
home = $(subst <start>,,$(subst <start>~/,$(value HOME)/,<start>$(1)))
path = $(if $(value $(1)),$(call quote,$(call home,$(value $(1)))),$(2))
option = $(if $(value $(2)),$(1) $(call path,$(2)))
succeeds = $(shell $(1) && echo yes)

out := $(call path,OUT,out)
args := $(value ARGS)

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

ifneq ($(DOCKER),1)
include make/tasks.mk make/checks.mk
endif
include make/docker.mk

clean: ## Remove the tools' caches and build files. Keeps OUT, VENV and data
	rm -rf build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find benchmarks common scripts tests tools -name __pycache__ -prune -exec rm -rf {} +

help: ## List the targets and variables
	@echo "Targets:"
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-19s%s\n", $$1, $$2 }' make/tasks.mk make/checks.mk \
		make/docker.mk Makefile
	@echo "Variables:"
	@sed -n 's/^#: /  /p' Makefile
