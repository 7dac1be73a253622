"""compare-layers: two forms of a model and a batch set, to the layers that make them differ."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from onnx import TensorProto, numpy_helper

from binfeed.batches.reader import BatchSet, open_batches
from binfeed.core.checked_json import from_json, parsing
from binfeed.core.doubts import Caveat, accept_flags, accepting, doubt
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.progress import note
from binfeed.core.text import shell_command, some_names
from binfeed.recipes.recipe import ImageRecipe
from binfeed.reports.layers import Remake, keep_float_flags
from binfeed.runtime.compatibility import check_fit, require_tensor
from binfeed.runtime.conversion import plan_conversion
from binfeed.runtime.layers import Ranking, rank_layers, spread_samples
from binfeed.runtime.models.calibration_samples import CALIBRATION_KEY, MISMATCH, SAMPLES_KEY, shared_samples
from binfeed.runtime.models.fp16 import cached_fp16
from binfeed.runtime.models.int8 import KEPT_KEY, METHOD_KEY, METHODS
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import Model, ModelOptions
from binfeed.runtime.models.onnx import INT8_TARGET_KEY, OnnxFile, load_structure


@dataclass(frozen=True, kw_only=True)
class LayersOptions:
    """compare-layers' options. Each field is the flag of its name, and `model_options` find the reference."""

    batches: Path
    precision: str | None
    keep_float: Sequence[str]
    allow_mismatch: bool
    model_options: ModelOptions


class ComparedLayers(NamedTuple):
    ranking: Ranking
    remake: Remake
    caveats: list[Caveat]


def compare_layers(reference: str, port: str | None, options: LayersOptions) -> ComparedLayers:
    """Rank a port's layers by the error that each one adds.

    Args:
        reference: An ONNX file, or a model that can be exported to one.
        port: Its quantised, converted or edited copy. None takes the reference in `options.precision`.
        options: The set to run, and any conversion to float16.
    """
    if port is None and options.precision is None:
        raise UsageError("Give a second ONNX file to compare with the reference, or --precision fp16.")
    if options.keep_float and options.precision is None:
        raise UsageError("--keep-float spares nodes from --precision fp16. Give that too, or neither.")
    batch_set = open_batches(options.batches)
    found = [find_model(reference, options.model_options), *([find_model(port)] if port else [])]
    models = [_for_set(model, batch_set) for model in found]
    files = [model.onnx_file() for model in models]
    for file in files:
        file.require_one_input("compare-layers")
    fit = check_fit(batch_set, models[0], files[0].inputs[0], allow_mismatch=options.allow_mismatch)
    caveats = [Caveat(MISMATCH, f"The set does not fit in {each}.") for each in fit.mismatches]
    # A float16 file may take float16 where its reference takes float32.
    input_spec, is_float = files[-1].inputs[0], files[-1].inputs[0].dtype.kind == batch_set.dtype.kind == "f"
    require_tensor(
        options.batches,
        batch_set,
        models[-1],
        replace(input_spec, dtype=batch_set.dtype) if is_float else input_spec,
    )
    ported = cached_fp16(files[-1], options.keep_float) if options.precision else files[-1]
    note(f"Running each layer of {port or f'{reference} in float16'} on the reference's own inputs.")
    ranking = rank_layers(files[0], ported, spread_samples(batch_set, files[0]))
    caveats += _doubt_unmatched(ranking)
    return ComparedLayers(ranking, _remake(reference, files[-1], options), caveats)


def _for_set(model: Model, batch_set: BatchSet) -> Model:
    """Export a PyTorch model for the set's shape, as validate does with a recipe that --size has changed."""
    set_recipe = batch_set.image_recipe
    own = model.recipe if model.is_original else None
    if set_recipe and isinstance(own, ImageRecipe) and set_recipe.sample_shape != own.sample_shape:
        note(f"{model.name} is given the recipe of {batch_set.path}, whose samples have another shape.")
        model = model.with_recipe(set_recipe)
    return model.for_input(str(batch_set.dtype), batch_set.sample_shape)


def _doubt_unmatched(ranking: Ranking) -> list[Caveat]:
    findings = []
    if len(ranking.layers) < ranking.reference_layers / 2:
        findings.append(
            f"Only {len(ranking.layers):,} of the reference's {ranking.reference_layers:,} layers are found "
            "in the port by name, so each of those is blamed for the unmatched layers before it too."
        )
    if ranking.unmatched_outputs:
        findings.append(
            f"The port gives {some_names(ranking.unmatched_outputs)} in another shape than the reference, "
            "so a fault in its last steps would not show."
        )
    way_out = "Give as the reference the very file that the port was made from"
    return [doubt("unmatched-layers", " ".join(findings), way_out)] if findings else []


def _remake(reference: str, port: OnnxFile, options: LayersOptions) -> Remake:
    """Find how the port was made, so that the advice changes nothing but the nodes in float."""
    with parsing(port.path, "Make it again."):
        kept = [*from_json(list[str], json.loads(port.metadata.get(KEPT_KEY, "[]"))), *options.keep_float]
    if not (port.quantised_type or METHOD_KEY in port.metadata):
        return Remake(kept)
    calibration = _calibration_set(port)
    words: list[str | Path] = ["binfeed", "quantize", reference, *options.model_options.flags()]
    words += ["--calibration", calibration or options.batches, "--target", _target(port)]
    words += ["-o", port.path.with_name(f"{port.path.stem}-mended.onnx")]
    accepted = [caveat.name for caveat in port.caveats]
    if MISMATCH in accepted or (options.allow_mismatch and calibration is None):
        words.append("--allow-mismatch")
    with accepting(name for name in accepted if name != MISMATCH):  # mending may take several rounds
        words += accept_flags()
    method = ["--method", port.metadata[METHOD_KEY]] if port.metadata.get(METHOD_KEY) in METHODS else []
    return Remake(kept, words, has_own_calibration=calibration is not None, method=method)


def _calibration_set(port: OnnxFile) -> Path | None:
    """Give the set that quantize recorded, if it lies there still with those very samples."""
    samples = port.metadata.get(SAMPLES_KEY, "").split()
    with suppress(BinfeedError, KeyError, ValueError):
        path = Path(from_json(str, json.loads(port.metadata[CALIBRATION_KEY])))
        batch_set = open_batches(path)
        if batch_set.sample_count == len(samples) == len(shared_samples(samples, batch_set)):
            return path
    return None


def _target(port: OnnxFile) -> str:
    """Give the port's --target. Another tool's file is for a CPU unless its zero points suit TensorRT."""
    if target := port.metadata.get(INT8_TARGET_KEY):
        return target
    graph = load_structure(port.path).graph
    names = {name for node in graph.node if node.op_type == "QuantizeLinear" for name in node.input[2:]}
    fits_tensorrt = all(
        each.data_type == TensorProto.INT8 and not numpy_helper.to_array(each, str(port.path.parent)).any()
        for each in graph.initializer
        if each.name in names
    )
    return "tensorrt" if fits_tensorrt else "cpu"


def compare_layers_command(
    reference: Model,
    port: Model,
    batch_set: BatchSet,
    *,
    precision: str | None,
    options: ModelOptions,
    keep_float: Sequence[str] = (),
    allow_mismatch: bool = False,
) -> str | None:
    """Word the command that looks into a FAIL of `port` at `precision`, or give None if none could.

    It reads a stored set as it is, and cannot see into an engine, a Python caller's object, or a quantised
    model that has no file of its own.
    """
    models = list(dict.fromkeys([reference.name, port.name]))
    if not batch_set.is_stored or any(each.is_live or not each.has_onnx for each in (reference, port)):
        return None
    if any(
        each.files and each.input and plan_conversion(batch_set, each, each.input)
        for each in (reference, port)
    ):
        return None
    if precision not in (None, "fp32", "fp16") or (len(models) == 1 and precision != "fp16"):
        return None
    words: list[str | Path] = ["binfeed", "compare-layers", *models, "--batches", batch_set.path]
    if precision == "fp16":
        words += ["--precision", "fp16", *keep_float_flags(keep_float)]
    if allow_mismatch:
        words.append("--allow-mismatch")
    return shell_command([*words, *options.flags(), *accept_flags()])
