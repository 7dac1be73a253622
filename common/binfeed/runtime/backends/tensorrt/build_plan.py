"""What to build: the shapes and the precision, decided from the ONNX file and the options alone."""

from dataclasses import dataclass

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.text import tensor_type
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.backends.further_inputs import FurtherInput
from binfeed.runtime.backends.input_choice import split_inputs
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.models.model import TensorSpec
from binfeed.runtime.models.onnx import OnnxFile

DEFAULT_BATCH_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class BuildPlan:
    """An engine to build.

    `batch_ranges` holds the least and the largest batch of each profile, which is tuned for the largest.
    An input that is not `dynamic` needs no profile, and has one range, of its own batch size.
    """

    input_name: str
    further_inputs: tuple[FurtherInput, ...]
    sample_shape: tuple[int, ...]
    batch_ranges: tuple[tuple[int, int], ...]
    dynamic: bool
    float_type: str
    to_fp16: bool
    keep_float: tuple[str, ...]
    quantised_type: str | None
    tf32: bool
    dla_core: int | None

    def precision(self, *, gpu_has_tf32: bool) -> str:
        """Word the precision for reports: `float16`, `float32 (TF32 allowed)`, `int8 (Q/DQ)`."""
        remarks = []
        if self.quantised_type:
            remarks += ["Q/DQ"] if self.float_type == "float32" else ["Q/DQ", f"the rest {self.float_type}"]
        if self.float_type == "float32" and self.tf32 and gpu_has_tf32:
            remarks.append("TF32 allowed")
        if self.dla_core is not None:
            remarks.append("DLA with GPU fallback")
        return (self.quantised_type or self.float_type) + (f" ({', '.join(remarks)})" if remarks else "")

    def open_shapes(self, rows: int) -> dict[str, tuple[int, ...]]:
        """Give the shapes that a profile must state for a batch of `rows`, by the inputs' names."""
        batch = (rows, *self.sample_shape)
        further = {each: each.shape(batch) for each in self.further_inputs}
        return {self.input_name: batch} | {
            each.name: further[each] for each in further if None in each.spec.shape
        }

    def batches(self) -> str:
        least, largest = min(self.batch_ranges)[0], max(most for _, most in self.batch_ranges)
        if least == largest:
            return f"batches of {largest}"
        tuned = ", ".join(map(str, sorted(most for _, most in self.batch_ranges)))
        return f"batches of {least} to {largest}, tuned for {tuned}"


def plan_build(file: OnnxFile, options: BackendOptions) -> BuildPlan:
    """Decide what to build. A file with a fixed batch keeps it, whatever `options.batch_sizes` are."""
    main, further = split_inputs(file.path, file.inputs, options)
    name, shape = main.name, main.shape
    if not shape:
        raise BinfeedError(
            f"The input {name} of {file.path} has no stated shape. "
            "Export it with the batch as the first dimension."
        )
    stored = file.float_type or "float32"
    if options.precision == "fp32":
        file.require_float32("be built")
    # TensorRT has no float64, and its parser narrows such weights.
    float_type = "float16" if options.precision == "fp16" else stored.replace("float64", "float32")
    if options.dla_core is not None and float_type != "float16" and not file.quantised_type:
        raise UsageError(
            "A DLA core runs only float16 and int8. Add --precision fp16, or leave --dla-core out."
        )
    if options.dla_core is not None and options.keep_float and options.precision == "fp16":
        raise UsageError(
            "With --dla-core, TensorRT chooses each layer's type itself. Leave --keep-float out."
        )
    return BuildPlan(
        input_name=name,
        further_inputs=tuple(further),
        sample_shape=_sample_shape(file, main, options),
        batch_ranges=((shape[0], shape[0]),) if shape[0] else _batch_ranges(options),
        dynamic=any(None in each.shape for each in file.inputs),
        float_type=float_type,
        to_fp16=float_type == "float16" and (stored != "float16" or bool(options.keep_float)),
        keep_float=tuple(sorted(set(options.keep_float))) if options.precision == "fp16" else (),
        quantised_type=file.quantised_type,
        tf32=options.tf32,
        dla_core=options.dla_core,
    )


def _batch_ranges(options: BackendOptions) -> tuple[tuple[int, int], ...]:
    sizes = sorted(set(options.batch_sizes)) or [DEFAULT_BATCH_SIZE]
    if options.dla_core is None:
        # Each begins at 1, so that a short last batch fits the profile that is in use.
        return tuple((1, size) for size in sizes)
    if len(sizes) > 1:
        raise UsageError("A DLA core takes no dynamic shapes. Give one --batch-size.")
    return ((sizes[0], sizes[0]),)


def _sample_shape(file: OnnxFile, main: TensorSpec, options: BackendOptions) -> tuple[int, ...]:
    requested, shape, fits = options.sample_shape, main.shape, main.takes_samples
    subject = f"{file.path} takes {tensor_type('', [shape[0] or 'N', *(size or '?' for size in shape[1:])])}"
    if requested is not None:
        if not fits(requested):
            raise BinfeedError(
                f"{subject}, which samples of {tensor_type('', requested)} do not fit. "
                "Use the model's own recipe, and give any --sample-shape without the batch."
            )
        return tuple(requested)
    if None not in shape[1:]:
        return tuple(size for size in shape[1:] if size)
    if isinstance(recipe := file.recipe, ImageRecipe) and fits(recipe.sample_shape):
        return recipe.sample_shape
    example = ",".join(str(size or "SIZE") for size in shape[1:])
    raise BinfeedError(
        f"{subject}, and an engine needs every size but the batch's. Give them to binfeed build-engine, by "
        f"adding --sample-shape {example}"
    )
