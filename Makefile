# Make installs binfeed and passes variables on. common/binfeed/cli/make_targets.py turns them into commands.

#: DATA          The folder of images or videos, or CIFAR. Default: data/imagenet/val if it exists, else the sample photos
#: LABELS        A label file for DATA. Default: the labels come from the folders
#: OUT           Where everything is written. Default: out
#: BS            The batch size. Default: 16. bench, validate and build-engine take a list, such as 1,8,64, and have their own default
#: RECIPE        How images become tensors, such as volo or timm:NAME. Default: the data's, or for bench-ck the model's
#: MODEL         An ONNX file, an engine or a PyTorch model. Default: CONFIG's, else the model of the set's recipe, else ResNet-50
#: BACKEND       What runs the model, such as tensorrt or onnxruntime. Default: the best at hand
#: BATCHES       A batch set to bench, validate, score, verify, inspect, rebatch or compare layers on. Default for bench: the newest VOLO set in OUT, unless MODEL, DATA or LABELS is given
#: CALIBRATION   For quantize and tune: the batch set to calibrate on
#: CONFIG        An mmaction2 or mmpretrain config, as a file or by name: the data to verify or preprocess, or the model
#: OUTPUTS       For score: what another tool wrote for BATCHES
#: THEIRS        For import-batches and compare-inputs: a folder of raw or .npy tensors that were made elsewhere
#: A             For compare and report: the reference run. For compare-layers: the reference model
#: B             For compare and report: the run to judge. For compare-layers: the port's ONNX file
#: ARGS          More options for the target's command, as the shell would read them
#: PYTHON        The interpreter that VENV is made from. Default: python3
#: VENV          The virtual environment that targets install into. Default: .venv
#: PREINSTALLED  Set to 1 to install nothing, and use the commands on the PATH
#: DOCKER        Set to 1 to run the target in the image
#: DOCKER_IMAGE  The image's name. Default: binfeed, built when first needed
#: DOCKER_GPUS   The GPUs for the image: all, none or device=N. Default: all, for targets that use one
#: DOCKER_ARGS   More options for `docker run`, as the shell would read them

# Variables that name something to read. DOCKER=1 mounts them read-only.
input_paths := DATA LABELS MODEL BATCHES CALIBRATION CONFIG OUTPUTS THEIRS A B
# Variables that say where a target runs. Every target takes them.
place_variables := PYTHON VENV PREINSTALLED DOCKER DOCKER_%
# Variables that binfeed and its libraries read from the environment. DOCKER=1 passes them in.
environment_variables := BINFEED_% CK_% ML_MODEL_% HF_% CUDA_DEVICE CUDA_DEVICE_ORDER CUDA_VISIBLE_DEVICES NO_COLOR \
	NVIDIA_TF32_OVERRIDE %_NUM_THREADS ORT_DISABLE_TELEMETRY HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy
# Targets that can use a GPU. DOCKER=1 gives them the host's.
gpu_targets := bench bench-ck build-engine doctor quantize tune validate test-gpu docker-shell

targets_of = $(shell sed -n 's/^\([a-z-]*\): .*/\1/p' $(1))
target_variables := $(filter-out $(place_variables),$(shell sed -n 's/^.: \([A-Z_]*\) .*/\1/p' Makefile))
on_command_line := $(foreach name,$(.VARIABLES),$(if $(filter command,$(origin $(name))),$(name)))

.DEFAULT_GOAL := help
.PHONY: $(call targets_of,Makefile $(wildcard make/*.mk))
# Targets share one environment, and a timing needs the machine to itself.
.NOTPARALLEL:
# Exporting would expand them, and a `$` in a path is no Make syntax.
unexport $(target_variables) DOCKER_ARGS

# $(call shell_word,VARIABLE,DEFAULT) is one shell word, whatever the value holds. Only a leading ~/ is expanded.
quote = '$(subst ','\'',$(1))'
expand_home = $(subst <start>,,$(subst <start>~/,$(value HOME)/,<start>$(1)))
shell_word = $(if $(value $(1)),$(call quote,$(call expand_home,$(value $(1)))),$(2))
args := $(value ARGS)

# $(call takes,VARIABLES) refuses any other variable on the command line, unless another goal's recipe names it.
taken_by = $(shell sed -n $(foreach goal,$(1),-e '/^$(goal):/{n;p;}') make/*.mk | tr -c A-Z_ ' ')
of_goals = $(call taken_by,$(MAKECMDGOALS))
not_taken = $(sort $(filter-out $(1) $(of_goals) $(place_variables) $(environment_variables) PIP_%,$(on_command_line)))
takes = $(if $(not_taken),$(error `make $@` does not take $(not_taken). It takes $(or $(1),none of its own)$(if \
	$(filter-out 0,$(MAKELEVEL)),. To keep a calling Makefile's variables out: set MAKEOVERRIDES= in it)))

# $(call run,VARIABLES) runs the binfeed command that the target is named after, with those that are set.
settings = $(foreach name,$(filter-out ARGS,$(1)),$(if $(value $(name)),--set=$(name)=$(call shell_word,$(name))))
run = @$(takes)$(bin)binfeed _make $@ $(venv_option) $(settings) -- $(if $(filter ARGS,$(1)),$(args))

# needs-EXTRA installs one of pyproject.toml's extras, and needs-core only the core. tools/install.py has more.
ifeq ($(PREINSTALLED),1)
bin :=
venv_option :=
python := $(call shell_word,PYTHON,python3)
needs-%: ;@:
else
venv := $(call shell_word,VENV,.venv)
bin := $(venv)/bin/
venv_option := --venv=$(venv)
python := $(bin)python
installer_python := $(if $(shell test -x $(python) && echo yes),$(python),$(call shell_word,PYTHON,python3))
needs-%:
	@$(installer_python) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { echo "Error: binfeed needs" \
		"Python 3.11 or newer, and" $(installer_python) "is not. Name another: make PYTHON=python3.12 ..." >&2; exit 1; }
	@$(installer_python) -m tools.install $(venv) $*
endif

ifneq ($(DOCKER),1)
include make/tasks.mk make/checks.mk
endif
include make/docker.mk

clean: ## Remove the tools' caches and build files. Keeps OUT, VENV and data
	$(call takes,)rm -rf build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find benchmarks common scripts tests tools -name __pycache__ -prune -exec rm -rf {} +

help: ## List the targets and variables
	@echo "Targets:"
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-19s%s\n", $$1, $$2 }' make/tasks.mk make/checks.mk \
		make/docker.mk Makefile
	@echo "Variables:"
	@sed -n 's/^#: /  /p' Makefile
