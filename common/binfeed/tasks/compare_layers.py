"""compare-layers: two forms of a model and a batch set, to the layers that make them differ."""

from dataclasses import replace
from pathlib import Path

from binfeed.backends.session import require_one_input
from binfeed.batches.reader import BatchSet, open_batches
from binfeed.core.errors import UsageError
from binfeed.core.flags import flag_words
from binfeed.core.progress import note, warn
from binfeed.core.text import shell_command
from binfeed.evaluate.compatibility import check_fit, require_tensor
from binfeed.evaluate.layers import Ranking, rank_layers, spread_samples
from binfeed.models.fp16 import cached_fp16
from binfeed.models.kinds import find_model
from binfeed.models.model import Model, ModelOptions
from binfeed.recipes.recipe import ImageRecipe


def compare_layers(
    reference: str, port: str | None, batches: Path, *, precision: str | None, options: ModelOptions
) -> Ranking:
    """Rank the layers of `port`, or of the reference itself, in `precision`. `options` find the latter."""
    if port is None and precision is None:
        raise UsageError("Give a second ONNX file to compare with the reference, or --precision fp16.")
    batch_set = open_batches(batches)
    models = [_for_set(find_model(reference, options), batch_set)]
    if port is not None:
        models.append(_for_set(find_model(port), batch_set))
    files = [model.onnx_file() for model in models]
    for model, file in zip(models, files, strict=True):
        require_one_input(model.name, [each.name for each in file.inputs])
    fit = check_fit(batch_set, models[0], files[0].inputs[0], allow_mismatch=True)
    for mismatch in fit.mismatches:
        warn(f"{batches} does not fit {reference}, so its layers see unusual values. {mismatch}.")
    # A float16 file may take float16 where its reference takes float32.
    takes, is_float = files[-1].inputs[0], files[-1].inputs[0].dtype.kind == batch_set.dtype.kind == "f"
    require_tensor(
        batches, batch_set, models[-1], replace(takes, dtype=batch_set.dtype) if is_float else takes
    )
    ported = cached_fp16(files[-1]) if precision else files[-1]
    note(f"Running each layer of {port or f'{reference} in float16'} on the reference's own inputs.")
    ranking = rank_layers(files[0], ported, spread_samples(batch_set, files[0]))
    if len(ranking.layers) < ranking.reference_layers / 2:
        warn(
            f"Only {len(ranking.layers):,} of the reference's {ranking.reference_layers:,} layers are found "
            "in the port by name. Each of those answers for the unmatched layers before it too."
        )
    return ranking


def _for_set(model: Model, batch_set: BatchSet) -> Model:
    """Export a PyTorch model for the set's shape, as validate does with a recipe that --size has changed."""
    made = ImageRecipe.from_json(batch_set.recipe)
    own = model.recipe if "torch" in model.forms else None
    if made and isinstance(own, ImageRecipe) and made.sample_shape != own.sample_shape:
        note(f"{model.name} is given the recipe of {batch_set.path}, whose samples have another shape.")
        model = model.with_recipe(made)
    return model.for_input(str(batch_set.dtype), batch_set.sample_shape)


def compare_layers_command(
    reference: Model, port: Model, batches: Path, *, precision: str | None, options: ModelOptions
) -> str | None:
    """Word the command that looks into a FAIL of `port` at `precision`, or give None if none could.

    It cannot see into an engine, a Python caller's object, or a quantised model that has no file of its own.
    """
    models = list(dict.fromkeys([reference.name, port.name]))
    if any(each.is_live or "onnx" not in each.forms for each in (reference, port)):
        return None
    if precision not in (None, "fp32", "fp16") or (len(models) == 1 and precision != "fp16"):
        return None
    to_fp16 = ["--precision", "fp16"] if precision == "fp16" else []
    words = [*models, "--batches", str(batches), *to_fp16, *flag_words(options)]
    return shell_command(["binfeed", "compare-layers", *words])
