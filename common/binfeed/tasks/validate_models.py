"""The two sides of validate: the reference in PyTorch, and the backend that the model is deployed on."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from binfeed.backends.choose import BackendName, backends_to_try, open_backend
from binfeed.backends.devices import DeviceUnavailableError
from binfeed.backends.onnxruntime import require_provider
from binfeed.backends.session import TensorSpec
from binfeed.backends.tensorrt.cuda import open_cuda
from binfeed.backends.tensorrt.library import import_tensorrt
from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.progress import Remarks, note
from binfeed.evaluate.compatibility import choose_batch_sizes, require_tensor
from binfeed.models.model import Model, find_model, names_a_file
from binfeed.models.onnx import MODEL_KEY, WEIGHTS_KEY, OnnxFile, read_onnx_file
from binfeed.openmmlab.config import is_config
from binfeed.recipes.recipe import ImageRecipe
from binfeed.tasks.bench import stated_input
from binfeed.tasks.bench_inputs import BenchOptions

_NAME_IT = "Give the timm name or the config that it was made from as --reference"


def is_model_file(name: str) -> bool:
    return names_a_file(name) and not is_config(name)


def find_reference(model: Model, named: str | None, options: BenchOptions, remarks: Remarks) -> Model:
    """The model itself, unless it is a file. One that the file names must have the file's own weights."""
    if model.file is None:
        if named is not None:
            raise UsageError(
                f"--reference is for an ONNX file or an engine, and {model.name} is its own. Leave it out."
            )
        return model
    if model.untrained:
        raise BinfeedError(f"{model.name} is untrained, so it has no accuracy to keep. Time it with bench.")
    if named is not None and is_model_file(named):
        raise UsageError(
            f"The reference runs in PyTorch, and {named} is a file. Give a timm name or a config, with its "
            "weights as --checkpoint. To hold two files against each other, bench both and compare the runs."
        )
    source = _onnx_source(model)
    metadata = source.metadata if source else {}
    weights = metadata.get(WEIGHTS_KEY)
    name = named or _stored_name(model, metadata.get(MODEL_KEY) if weights else None)
    reference = find_model(name, checkpoint=options.checkpoint, cfg_options=options.cfg_options)
    used = options.checkpoint or f"{reference.name}'s published weights"
    if weights == reference.sha256:
        remarks.note(f"The reference is {reference.name}, with the weights that {model.name} was made from.")
    elif weights is None:
        remarks.note(
            f"The reference is {reference.name}. Whether {model.name} has the same weights is unknown."
        )
    elif named:
        remarks.warn(f"{model.name} was not made from {used}, so the verdict covers a change of weights too.")
    else:
        raise BinfeedError(
            f"{model.name} was made from weights with the SHA-256 {weights}, and that of {used} is "
            f"{reference.sha256}. Give the right file as --checkpoint, or pass --reference {name} to use "
            "these all the same."
        )
    return reference


def _onnx_source(model: Model) -> OnnxFile | None:
    """An engine's description has the hash of its ONNX file, and that file has the hash of the weights."""
    if model.onnx_file:
        return read_onnx_file(model.onnx_file)
    if model.engine_file and (facts := model.engine_facts):
        for path in sorted(model.engine_file.resolve().parent.glob("*.onnx")):
            with suppress(BinfeedError):
                file = read_onnx_file(path)
                if file.metadata.get(MODEL_KEY) == facts.model and file.sha256() == facts.model_sha256:
                    return file
    return None


def _stored_name(model: Model, name: str | None) -> str:
    if name is None and model.engine_facts:
        raise BinfeedError(
            f"The weights of {model.name}, an engine of {model.engine_facts.model}, cannot be checked "
            f"without the exported ONNX file that it was built from. {_NAME_IT}, or put that file beside it."
        )
    if name is None:
        raise BinfeedError(f"{model.name} does not say which model it was made from. {_NAME_IT}.")
    # A config is code, so a model file gets to name only one that OpenMMLab ships.
    if names_a_file(name) or name.endswith(".py") or is_config(name) != bool(model.config_recipe):
        raise BinfeedError(f"{model.name} was made from {name}, which is not a published model. {_NAME_IT}.")
    return name


def deployed_backend(model: Model, options: BenchOptions, remarks: Remarks) -> BackendName:
    """What bench would choose, but PyTorch only by name. Nothing is exported or built to find out."""
    passed_over = []
    for name, device in backends_to_try(model, options.backend, options.device, options.backend_options):
        if name == "torch" and options.backend != "torch":
            continue
        try:
            if name == "tensorrt":
                import_tensorrt(device)
                with open_cuda(device, options.backend_options.cuda_adapter):
                    pass
            else:
                device.hardware_name()
            if name == "onnxruntime":
                require_provider(device)
        except DeviceUnavailableError as error:
            passed_over.append(str(error))
            continue
        if name == "torch":
            remarks.warn("The reference runs in PyTorch too, so the verdict says nothing of an export.")
        elif options.backend == "auto":
            note(" ".join([f"The deployed backend is {name}.", *passed_over]))
        return name
    raise DeviceUnavailableError("\n".join(dict.fromkeys(passed_over)))


def require_usable_file(
    model: Model, options: BenchOptions, source: Path, made: BatchSet | ImageRecipe
) -> None:
    """Whether an ONNX file or an engine takes these samples and batch sizes, as far as needs no build."""
    if model.onnx_file and options.backend == "tensorrt":
        if shape := stated_input(model):
            require_tensor(source, made, model, TensorSpec("input", np.dtype(made.dtype), shape))
        return
    choices = options.backend_options
    with open_backend(model, backend=options.backend, device=options.device, options=choices) as backend:
        require_tensor(source, made, model, backend.input)
        if isinstance(made, ImageRecipe):
            choose_batch_sizes(options.batch_sizes, 1, model, backend, made.sample_shape)
