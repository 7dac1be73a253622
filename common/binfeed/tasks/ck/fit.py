"""Whether CK's variables give a model what it expects."""

import numpy as np

from binfeed.backends.base import TensorSpec
from binfeed.backends.models import Model
from binfeed.backends.onnx_file import read_onnx_file
from binfeed.errors import BinfeedError
from binfeed.progress import note, warn
from binfeed.recipes.image import ImageRecipe
from binfeed.recipes.tensor import TensorFormat
from binfeed.tasks.ck import variables as ck
from binfeed.tasks.ck.loading import Loading
from binfeed.tasks.ck.settings import CkSettings
from binfeed.text import tensor_type

_PIXEL_TOLERANCE = 0.25  # grey levels: forgives rounded constants and float16
_GEOMETRY = ("size", "crop", "crop_mode", "interpolation", "library")


def shape_to_build(loading: Loading, model: Model) -> tuple[int, ...] | None:
    """The sample's shape, where an ONNX file leaves it open. Raises BinfeedError if that cannot fit."""
    inputs = list(read_onnx_file(model.onnx_file).inputs.values()) if model.onnx_file else []
    if len(inputs) != 1 or None not in (sides := inputs[0][1:]):
        return None
    if not _fits(loading.sample_shape, sides):
        raise BinfeedError(
            f"{model.name} takes samples of {tensor_type('', [side or '?' for side in sides])}, and the "
            f"variables give {tensor_type('', loading.sample_shape)}. "
            f"Check {ck.LAYOUT} (NCHW, NHWC or CHW4) and the images' size."
        )
    return loading.sample_shape


def rows_to_feed(settings: CkSettings, model: Model, takes: TensorSpec) -> int:
    """The batch's size with its padding. Raises BinfeedError unless the model takes such a batch."""
    loading, fixed = settings.loading, takes.shape[0]
    rows = settings.batch_size
    if settings.padded_size:
        rows = max(rows, fixed or settings.padded_size)
    if fixed not in (None, rows):
        padding = f", or {ck.USE_DLA}=YES to pad with zeros" if fixed and fixed > rows else ""
        raise BinfeedError(
            f"{model.name} has a fixed batch size of {fixed}, and {ck.BATCH_SIZE} is {rows}. "
            f"Set it to {fixed}{padding}."
        )
    shape = (rows, *loading.sample_shape)
    if not _fits(shape, takes.shape) or takes.dtype != loading.input_type:
        raise BinfeedError(
            f"{model.name} takes {takes}, and the variables give {tensor_type(loading.input_type, shape)}. "
            f"Check {ck.INPUT_TYPE}, {ck.LAYOUT} (NCHW, NHWC or CHW4) and the images' size."
        )
    return rows


def _fits(shape: tuple[int, ...], taken: tuple[int | None, ...]) -> bool:
    return len(shape) == len(taken) and all(
        wanted in (None, side) for side, wanted in zip(shape, taken, strict=True)
    )


def warn_of_doubts(loading: Loading, made: ImageRecipe | None, model: Model) -> None:
    """The variables are obeyed, as in CK. `made` is the images' recipe, where binfeed wrote them."""
    on_disk = loading.normalised_on_disk
    if on_disk and (loading.value_range or loading.means or loading.stds):
        note(f"float32 files are normalised already, so {ck.NORMALISE}, means and deviations are not used.")
    if loading.input_type.kind == "u" and not on_disk and (loading.means or loading.subtract_mean):
        warn(
            f"A mean is subtracted, and {loading.input_type} has no negative values. See {ck.SUBTRACT_MEAN}."
        )
    if (expected := model.recipe) is None:
        return
    if made and (changed := [name for name in _GEOMETRY if getattr(made, name) != getattr(expected, name)]):
        note(
            f"The images differ from the model's recipe in {', '.join(changed)}, which may move the accuracy."
        )
    if loading.bgr != (expected.channel_order == "bgr"):
        order = expected.channel_order.upper()
        warn(f"{model.name} expects {order}, and {ck.BGR} says otherwise, so the accuracy will be wrong.")
    elif loading.shape[2] == 3 and (made or not on_disk) and not _normalises_as(loading, made, expected):
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (expected.mean, expected.std))
        way_out = (
            "Preprocess with the model's recipe."
            if on_disk
            else f"Set {ck.NORMALISE}=YES {ck.LOWER}=0 {ck.UPPER}={255 / expected.scale:g} "
            f"{ck.MEANS}='{mean}' {ck.STDS}='{std}'."
        )
        warn(f"The normalisation is not that of {model.name}, so the accuracy will be wrong. {way_out}")


def _normalises_as(loading: Loading, made: ImageRecipe | None, expected: ImageRecipe) -> bool:
    """Compared by effect, on a picture of every grey level."""
    if expected.dtype == "uint8":
        return True
    levels = TensorFormat(made).table if made else np.tile(np.arange(256), (3, 1))
    ours = loading.normalised(levels.T[None])[0].T
    theirs = TensorFormat(expected).table.astype(np.float32)
    grey_level = abs(theirs[:, -1:] - theirs[:, :1]) / 255
    return bool((abs(ours - theirs) <= _PIXEL_TOLERANCE * grey_level).all())
