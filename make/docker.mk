# The image, and the targets that DOCKER=1 sends into it. docs/docker.md is the manual.

ifeq ($(origin DOCKER),command line)
$(if $(filter-out 0 1,$(DOCKER)),$(error DOCKER=$(DOCKER) means nothing. Give DOCKER=1 to run in the image))
endif

docker_image := $(call quote,$(or $(value DOCKER_IMAGE),binfeed))
docker_build := docker build --file docker/Dockerfile --tag $(docker_image)

# Whatever is on the command line goes in, and so do the listed variables from the environment.
listed := $(shell sed -n 's/^.: \([A-Z_]*\) .*/\1/p' Makefile) $(input_paths)
given = $(foreach name,$(.VARIABLES),$(if $(filter command,$(origin $(name))),$(name)))
inherited = $(foreach name,$(listed),$(if $(filter environment,$(origin $(name))),$(name)))
passed = $(filter-out DOCKER DOCKER_% PYTHON VENV PREINSTALLED,$(sort $(given) $(inherited)))
in_image = $(call path,PYTHON,python3) -m tools.in_image $@ --image=$(docker_image) --inputs='$(input_paths)' \
	--gpus=$(if $(filter $@,$(gpu_targets)),$(call quote,$(or $(value DOCKER_GPUS),auto)),none) \
	$(foreach name,$(passed),--set=$(call quote,$(name)=$(value $(name)))) -- $(value DOCKER_ARGS)

.PHONY: needs-image
needs-image:
	@docker version >/dev/null || { echo "Error: this needs Docker, running and open to this user." >&2; exit 1; }
	@docker image inspect $(docker_image) >/dev/null 2>&1 || $(if $(value DOCKER_IMAGE),{ echo "Error: there is no" \
		"image" $(docker_image) "here. Pull it or run: make docker-build" DOCKER_IMAGE=$(docker_image); false; },$(docker_build) .) >&2

docker-build: ## Build the image. ARGS="--build-arg NAME=VALUE" changes it
	$(docker_build) $(args) .

docker-shell: needs-image ## Open a shell in the image, with the same mounts as DOCKER=1
	@$(in_image)

test-image: needs-test ## Build the image on Debian with buildah, GPU parts off, and use it. Needs root
	$(python) -m pytest tests/image/check_image.py $(args)

ifeq ($(DOCKER),1)
$(call targets_of,make/tasks.mk make/checks.mk): needs-image
	@$(in_image)
endif
