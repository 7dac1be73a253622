# A target for each of binfeed's commands, with the variables that it takes.
#
# A variable becomes the command's option of that name (BS is --batch-size), or else its next argument, and
# OUT becomes `-o OUT/TARGET`. A target that needs more has a function in common/binfeed/cli/make_targets.py.
# Extras are installed when the command comes to need them.

sample-data: needs-core ## Write the sample photos to OUT/sample-data
	$(call run,OUT)

sample-videos: needs-core ## Write a few generated clips, with a list and a config, to OUT/sample-videos
	$(call run,OUT)

verify-dataset: needs-core ## Check CONFIG, else BATCHES, else DATA, and list what is broken in OUT/brokenfiles.log
	$(call run,DATA LABELS BATCHES CONFIG OUT ARGS)

subset-cifar: needs-core ## Write a class-balanced subset of DATA, else data/cifar-10-batches-py, to OUT/pickle-cifar-10
	$(call run,DATA OUT ARGS)

preprocess-images: needs-core ## Write DATA as batches in OUT/RECIPE-bsN, or CONFIG's images in OUT/CONFIG-bsN
	$(call run,DATA LABELS CONFIG RECIPE BS OUT ARGS)

preprocess-video: needs-core ## Write CONFIG's test videos, else a few generated clips, as batches in OUT/CONFIG-bsN
	$(call run,DATA LABELS CONFIG BS OUT ARGS)

preprocess-volo: needs-core ## Write DATA as VOLO's batches in OUT/volo-bsN, with the label file in OUT
	$(call run,DATA LABELS BS OUT ARGS)

rebatch: needs-core ## Regroup BATCHES, a set called NAME or NAME-bsK, into OUT/NAME-bsN
	$(call run,BATCHES BS OUT ARGS)

import-batches: needs-core ## Copy the tensors in THEIRS into OUT/import-batches, with the samples and labels of BATCHES, or LABELS
	$(call run,THEIRS BATCHES LABELS OUT ARGS)

inspect-batches: needs-core ## Describe BATCHES, else the newest set in OUT, and draw it in OUT/NAME.png
	$(call run,BATCHES OUT ARGS)

export-model: needs-core ## Export a PyTorch model to OUT/MODEL.onnx, or CONFIG's to OUT/CONFIG.onnx
	$(call run,MODEL CONFIG OUT ARGS)

quantize: needs-core ## Write MODEL in INT8 to OUT/MODEL-int8.onnx, calibrated on CALIBRATION and judged on BATCHES
	$(call run,MODEL CALIBRATION BATCHES OUT ARGS)

build-engine: needs-core ## Build OUT/NAME.engine from MODEL or CONFIG, which is exported first unless it is an ONNX file
	$(call run,MODEL CONFIG BS OUT ARGS)

doctor: needs-core ## Show the driver, the GPUs, and whether each backend works
	$(call run,)

bench: needs-core ## Measure accuracy and speed
	$(call run,DATA LABELS BATCHES CONFIG MODEL BACKEND BS OUT ARGS)

bench-ck: needs-core ## Run Collective Knowledge's benchmark, into OUT/ck
	$(call run,DATA LABELS RECIPE MODEL BACKEND BS OUT ARGS)

score: needs-core ## Score OUTPUTS, which another tool wrote for BATCHES, into OUT/runs/BATCHES-OUTPUTS
	$(call run,OUTPUTS BATCHES OUT ARGS)

compare: needs-core ## Judge the run B against the reference run A, into OUT/comparison
	$(call run,A B OUT ARGS)

compare-layers: needs-core ## Rank the layers of the port B by the error that each adds against the model A, on BATCHES
	$(call run,A B BATCHES ARGS)

compare-inputs: needs-core ## Check that THEIRS holds the tensors of BATCHES, or find the recipe that made them of DATA
	$(call run,BATCHES THEIRS DATA OUT ARGS)

validate: needs-core ## Prove that MODEL on BACKEND is as accurate as in PyTorch, into OUT/validate
	$(call run,DATA LABELS BATCHES CONFIG MODEL BACKEND BS OUT ARGS)

tune: needs-core ## Find the fastest backend, precision and batch size with which MODEL passes, into OUT/tune
	$(call run,DATA LABELS BATCHES CONFIG MODEL BACKEND BS CALIBRATION OUT ARGS)

report: needs-core ## Write OUT/report.html on the reference run A, the run B, and any more in ARGS
	$(call run,A B OUT ARGS)
