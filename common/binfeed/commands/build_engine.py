"""build-engine: an ONNX file to a TensorRT engine."""

from dataclasses import dataclass
from pathlib import Path

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.text import shell_word
from binfeed.runtime.backends.devices import parse_device
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.backends.tensorrt import build
from binfeed.runtime.backends.tensorrt.build_plan import BuildPlan, plan_build
from binfeed.runtime.models.engine import EngineMetadata, is_engine
from binfeed.runtime.models.kinds import is_converted
from binfeed.runtime.models.onnx import read_onnx_file


@dataclass(frozen=True)
class Built:
    metadata: EngineMetadata
    plan: BuildPlan


def build_engine(source: str, out: Path, *, device: str, options: BackendOptions) -> Built:
    """Build a TensorRT engine, and write its description beside it.

    Args:
        source: The ONNX file.
        out: The .engine file to write.
        device: `cuda` or `cuda:N`, of the kind that is to run the engine.
        options: The precision, plugins and shapes to build for.
    """
    if not is_converted(source):
        raise UsageError(
            f"{source} is not an ONNX file. If it is a PyTorch model, export it first: "
            f"binfeed export-model {shell_word(source)} -o model.onnx"
        )
    if is_engine(Path(source)):
        raise UsageError(f"{source} is an engine already. Give the ONNX file that it was built from.")
    if not is_engine(out):
        raise UsageError(f"The output is {out}. Give a new file name that ends in .engine.")
    gpu = parse_device(device)
    if gpu.gpu is None:
        raise UsageError(
            "TensorRT builds on the GPU that is to run the engine. Pass --device cuda or cuda:N."
        )
    file = read_onnx_file(Path(source))
    plan = plan_build(file, options)
    fixed_batch = next(each.shape[0] for each in file.inputs if each.name == plan.input_name)
    if fixed_batch and set(options.batch_sizes) - {fixed_batch}:
        raise BinfeedError(
            f"{source} is fixed to batches of {fixed_batch}. "
            "Leave --batch-size out, or export the model with a dynamic batch."
        )
    return Built(build.build_engine(file, out, gpu, options), plan)
