# A target for each of binfeed's commands.

labels := $(call option,--labels,LABELS)
batch_size := $(or $(BS),16)
recipe := $(or $(RECIPE),resnet50)
export_model := $(or $(value MODEL),resnet50.a1_in1k)
file_name = $(call quote,$(subst /,-,$(subst :,-,$(1))))
config := $(call path,CONFIG)
config_name = $(shell name=$$(basename -- $(config) .py); printf %s "$$name" | sed 's/.*:://')

# A link to a disk that is not mounted is an error to report, not a reason to use the sample photos.
imagenet := data/imagenet/val
real_data := $(or $(value DATA),$(call succeeds,{ test -e $(imagenet) || test -L $(imagenet); }))
data := $(if $(real_data),$(call path,DATA,$(imagenet)),$(out)/sample-data)
needs_data := $(if $(real_data),needs-core,sample-data)

# Looked up late, so that `make preprocess-volo bench` finds the set that it has just written.
manifest := .binfeed/manifest.json
newest_bs = $(shell ls -t $(out)/$(call file_name,$(1))-bs*/$(manifest) 2>/dev/null | \
	sed -n 's|.*-bs\([0-9][0-9]*\)/$(manifest)$$|\1|p' | head -n 1)
volo_bs = $(if $(value BATCHES)$(value MODEL)$(config)$(value DATA)$(labels),,$(call newest_bs,volo))
config_bs = $(if $(config),$(call newest_bs,$(config_name)))
config_set = $(if $(config_bs),$(out)/$(call file_name,$(config_name)-bs$(config_bs)))
volo_set = $(if $(volo_bs),$(out)/volo-bs$(volo_bs))
volo_outdated = $(and $(volo_set),$(real_data),$(call succeeds,grep -qs '"demo": true' $(volo_set)/$(manifest)))
bench_set = $(if $(value BATCHES),$(call path,BATCHES),$(or $(config_set),$(volo_set)))

# These take a model: an ONNX file, an engine, or else a timm name.
is_onnx = $(filter %.onnx %.ONNX,$(lastword $(1)))
is_engine = $(filter %.engine %.plan %.trt,$(lastword $(1)))
model_needs = $(if $(call is_engine,$(1)),needs-tensorrt,$(if $(call is_onnx,$(1)),needs-core,needs-timm))

backend_needs := $(if $(filter tensorrt,$(value BACKEND)),needs-tensorrt)
ray_needs := $(if $(filter --ray --ray=%,$(args)),needs-ray)
config_model := $(if $(value MODEL),,$(config))
config_needs := $(if $(config_model),needs-openmmlab)
bench_needs := $(call model_needs,$(value MODEL)) $(config_needs) $(backend_needs)
recipe_needs := $(if $(filter timm:%,$(recipe)),needs-timm) $(if $(filter mlperf-% ck-%,$(recipe)),needs-opencv)
has_videos = $(and $(value DATA),$(call succeeds,find -L $(data) -maxdepth 4 -type f 2>/dev/null | head -n 200 | \
	grep -qiE '[.](3gp|avi|flv|m4v|mkv|mov|mp4|mpeg|mpg|ogv|ts|webm|wmv)$$'))
folder_needs = $(if $(and $(filter verify-dataset,$(MAKECMDGOALS)),$(has_videos)),needs-openmmlab,$(needs_data))
verify_needs := $(if $(config),needs-openmmlab,$(if $(value BATCHES),needs-core,$(folder_needs)))

preprocess_volo = $(bin)binfeed preprocess-volo --src $(data) --des $(out)/volo-bs$(1) --batchsize $(1) \
	--label-file $(out)/volo_val_bs$(1).txt $(labels)

bench: $(bench_needs) $(if $(bench_set),,$(needs_data)) ## Measure accuracy and speed
	$(if $(volo_outdated),$(call preprocess_volo,$(volo_bs)))
	$(bin)binfeed bench $(or $(bench_set),$(data) $(labels)) --work-dir $(out) $(call option,--model,$(if \
		$(config_model),CONFIG,MODEL)) $(call option,--backend,BACKEND) $(call option,--batch-size,BS) $(args)

preprocess-volo: $(needs_data) $(ray_needs) ## Write DATA as VOLO's batches in OUT/volo-bsN, with the label file in OUT
	$(call preprocess_volo,$(batch_size)) $(args)

set_folder = -o $(out)/$(call file_name,$(1)-bs$(batch_size))
by_recipe = $(data) $(call set_folder,$(recipe)) --recipe $(call quote,$(recipe))
by_config = $(call path,DATA) --config $(config) $(call set_folder,$(config_name)) $(call option,--recipe,RECIPE)
image_needs := $(if $(config),needs-openmmlab,$(needs_data) $(recipe_needs))
preprocess-images: $(image_needs) $(ray_needs) ## Write DATA as batches in OUT/RECIPE-bsN, or CONFIG's images in OUT/CONFIG-bsN
	$(bin)binfeed preprocess-images $(if $(config),$(by_config),$(by_recipe)) --batch-size $(batch_size) $(labels) $(args)

video_set = $(call set_folder,$(1)) --bts $(batch_size)
clips := $(out)/sample-videos
own_videos = --config $(config) $(call option,--data-root,DATA) $(call option,--ann-file,LABELS) $(call \
	video_set,$(config_name))
demo_videos = --config $(clips)/tsn.py --data-root $(clips) --ann-file $(clips)/list.txt $(call video_set,sample-videos)
no_config = $(error Videos need a pipeline, so give CONFIG too: an mmaction2 config, as a file or by name)
video_needs := $(if $(config)$(value DATA)$(labels),$(if $(config),needs-openmmlab),sample-videos)
preprocess-video: $(video_needs) $(ray_needs) ## Write CONFIG's test videos, else a few generated clips, as batches in OUT/CONFIG-bsN
	$(bin)binfeed preprocess-video $(if $(config),$(own_videos),$(if $(video_needs),$(demo_videos),$(no_config))) $(args)

cifar := data/cifar-10-batches-py
subset-cifar: needs-core ## Write a class-balanced subset of DATA, else data/cifar-10-batches-py, to OUT/pickle-cifar-10
	$(bin)binfeed subset-cifar --input_dir $(call path,DATA,$(cifar)) --output_dir $(out)/pickle-cifar-10 $(args)

batches := $(call path,BATCHES)
folder_name = $(shell basename -- $(1))
set_name = $(shell basename -- $(batches) | sed 's/-bs[0-9][0-9]*$$//')
is_volo = $(call succeeds,grep -qs '"name": "volo"' $(batches)/$(manifest))
volo_labels = $(if $(is_volo),--label-file $(out)/$(call file_name,$(set_name)_val_bs$(batch_size).txt))
rebatch: $(if $(batches),needs-core) ## Regroup BATCHES, a set called NAME or NAME-bsK, into OUT/NAME-bsN
	$(if $(batches),,$(error Give the set to regroup, as in: make rebatch BATCHES=out/volo-bs16 BS=64))
	$(bin)binfeed rebatch $(batches) $(call set_folder,$(set_name)) --batch-size $(batch_size) $(volo_labels) $(args)

newest_set = $(shell ls -t -- $(out)/*/$(manifest) $(out)/batches/*/$(manifest) 2>/dev/null | sed -n '1s|/$(manifest)$$||p')
no_set = $(error There is no finished batch set in $(out). Run a preprocess target, or give BATCHES)
inspected = $(or $(batches),$(call quote,$(or $(newest_set),$(no_set))))
inspect-batches: needs-core ## Describe BATCHES, else the newest set in OUT, and draw it in OUT/NAME.png
	$(bin)binfeed inspect-batches $(inspected) --png $(out)/$(call file_name,$(call folder_name,$(inspected)).png) $(args)

outputs := $(call path,OUTPUTS)
can_score := $(and $(outputs),$(batches))
score: $(if $(can_score),needs-core) ## Score OUTPUTS, which another tool wrote for BATCHES, into OUT/runs/BATCHES-OUTPUTS
	$(if $(can_score),,$(error Give the outputs and their set, as in: make score OUTPUTS=result BATCHES=out/volo-bs16))
	$(bin)binfeed score $(outputs) --batches $(batches) -o $(out)/runs/$(call file_name,$(call \
		folder_name,$(batches))-$(call folder_name,$(outputs))) $(args)

can_compare := $(and $(value A),$(value B))
compare: $(if $(can_compare),needs-core) ## Judge the run B against the reference run A, into OUT/comparison
	$(if $(can_compare),,$(error Give two runs, the reference first, as in: make compare A=out/runs/torch B=out/runs/port))
	$(bin)binfeed compare $(call path,A) $(call path,B) -o $(out)/comparison $(args)

lacks_data := $(and $(config),$(if $(batches)$(value DATA),,yes))
validated_model = $(if $(value MODEL),$(call path,MODEL) $(call option,--reference,CONFIG),$(or $(config),$(export_model)))
validate_needs := needs-timm $(if $(call is_engine,$(value MODEL)),needs-tensorrt) $(if $(config),needs-openmmlab) \
	$(backend_needs) $(if $(batches),,$(needs_data))
validate: $(if $(lacks_data),,$(validate_needs)) ## Prove that MODEL on BACKEND is as accurate as in PyTorch, into OUT/validate
	$(if $(lacks_data),$(error Give the config's data too: DATA as its root, or BATCHES))
	$(bin)binfeed validate $(or $(batches),$(data) $(labels)) --model $(validated_model) -o $(out)/validate $(call \
		option,--backend,BACKEND) $(call option,--batch-size,BS) $(args)

verified_config = $(if $(config),$(config) $(call option,--data-root,DATA) $(call option,--ann-file,LABELS))
verify-dataset: $(verify_needs) $(ray_needs) ## Check CONFIG, else BATCHES, else DATA, and list what is broken in OUT/brokenfiles.log
	@mkdir -p -- $(out)
	$(bin)binfeed verify-dataset $(or $(verified_config),$(call \
		path,BATCHES),$(data) $(labels)) --out-path $(out)/brokenfiles.log $(args)

exported := $(out)/$(call file_name,$(export_model).onnx)
export_onnx = $(bin)binfeed export-model $(call quote,$(export_model)) -o $(exported)
export_config = $(bin)binfeed export-model $(config) -o $(out)/$(call file_name,$(config_name).onnx)
export-model: needs-timm $(config_needs) ## Export a timm model to OUT/MODEL.onnx, or CONFIG's to OUT/CONFIG.onnx
	$(if $(config_model),$(export_config),$(export_onnx)) $(args)

given_onnx := $(if $(call is_onnx,$(value MODEL)),$(call path,MODEL))
engine_name = $(if $(given_onnx),$(shell name=$$(basename -- $(given_onnx)); printf %s "$${name%.*}"),$(export_model))
build-engine: needs-tensorrt $(if $(given_onnx),,needs-timm) ## Build OUT/MODEL.engine from an ONNX file or a timm name
	$(if $(given_onnx),,$(export_onnx))
	$(bin)binfeed build-engine $(or $(given_onnx),$(exported)) -o $(out)/$(call file_name,$(engine_name).engine) $(call \
		option,--batch-size,BS) $(args)

# CK's variables, where they are set, take the place of DATA and MODEL, and the files go where CK expects them.
ck_images := $(value CK_ENV_DATASET_IMAGENET_PREPROCESSED_DIR)
ck_model := $(or $(value CK_ENV_TENSORRT_MODEL_FILENAME),$(value MODEL))
ck_needs := $(call model_needs,$(ck_model)) $(backend_needs) $(recipe_needs) $(if $(ck_images),,$(needs_data))
bench-ck: $(ck_needs) ## Run Collective Knowledge's benchmark, into OUT/ck
	$(bin)binfeed bench-ck $(if $(ck_images),,--data $(data) $(labels) -o $(out)/ck) $(call option,--model,MODEL) $(call \
		option,--recipe,RECIPE) $(call option,--backend,BACKEND) $(call option,--batch-size,BS) $(args)

sample-data: needs-demo ## Write the sample photos to OUT/sample-data
	$(bin)binfeed sample-data -o $(out)/sample-data

sample-videos: needs-openmmlab ## Write a few generated clips, with a list and a config, to OUT/sample-videos
	$(bin)binfeed sample-videos -o $(clips)
