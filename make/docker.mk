# The image, and the targets that DOCKER=1 sends into it. docs/start.md is the manual.

ifeq ($(origin DOCKER),command line)
$(if $(filter-out 0 1,$(DOCKER)),$(error DOCKER=$(DOCKER) means nothing. Give DOCKER=1 to run in the image))
endif

docker_image := $(call quote,$(or $(value DOCKER_IMAGE),binfeed))
host_python := $(call shell_word,PYTHON,python3)
engine = $(if $(shell command -v docker),docker,$(if $(shell command -v podman),podman,docker))
# An older driver or GPU gets an image for its own CUDA.
docker_build = $(engine) build --file docker/Dockerfile --tag $(docker_image) $$($(host_python) -m tools.cuda_packages)

# Whatever is on the command line goes in, unless it is only another goal's. So do targets' variables
# from the environment.
for_this_goal = $(filter-out $(filter-out $(call taken_by,$@),$(of_goals)),$(on_command_line))
from_environment := $(foreach name,$(target_variables),$(if $(filter environment,$(origin $(name))),$(name)))
pass_as = $(foreach name,$(sort $(filter-out $(place_variables),$(2))),$(1)=$(call quote,$(name)=$(value $(name))))
in_image = $(host_python) -m tools.in_image $@ --engine=$(engine) --image=$(docker_image) --inputs='$(input_paths)' \
	--gpus=$(if $(filter $@,$(gpu_targets)),$(call quote,$(or $(value DOCKER_GPUS),auto)),none) \
	--environment='$(subst %,*,$(environment_variables))' $(call pass_as,--set,$(for_this_goal)) \
	$(call pass_as,--inherit,$(from_environment)) -- $(value DOCKER_ARGS)

.PHONY: needs-image
needs-image:
	@$(engine) version >/dev/null || { echo "Error: this needs Docker or Podman, running and open to this user." >&2; exit 1; }
	@$(engine) image inspect $(docker_image) >/dev/null 2>&1 || $(if $(value DOCKER_IMAGE),{ echo "Error: there is no" \
		"image" $(docker_image) "here. Pull it or run: make docker-build" DOCKER_IMAGE=$(docker_image); false; },$(docker_build) .) >&2

docker-build: ## Build the image. ARGS="--build-arg NAME=VALUE" changes it
	$(call takes,ARGS)$(docker_build) $(args) .

docker-shell: needs-image ## Open a shell in the image, with the same mounts as DOCKER=1
	@$(in_image)

test-image: needs-test ## Build the image on Debian with buildah, GPU parts off, and use it. Needs root
	$(call takes,ARGS)$(python) -m pytest tests/image/check_image.py $(args)

ifeq ($(DOCKER),1)
$(call targets_of,make/tasks.mk make/checks.mk): needs-image
	@$(in_image)
endif
