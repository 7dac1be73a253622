"""The rows of a model's batches, and from the scores of a video's views to its own, as in mmaction2."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet
from binfeed.core.arrays import are_probabilities, score_vectors, softmax
from binfeed.core.doubts import doubt
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import Remarks
from binfeed.core.text import counted, tensor_type
from binfeed.recipes.recipe import Recipe, VideoRecipe
from binfeed.runtime.conversion import Conversion

_FRAME_SET_AXES = 4  # frames, channels, height, width


class Averaging(NamedTuple):
    """A model gives `views` rows of scores a video, and `method` is as for `average_views`."""

    views: int
    method: str | None


def view_scores(output: NDArray[Any], videos: int) -> NDArray[Any] | None:
    """Reshape [videos x views, classes] or [videos, classes] to [videos, views, classes], or give None."""
    if not output.ndim or len(output) % videos:
        return None
    rows = output
    if len(output) == videos and output.ndim >= 3 and output.shape[2] > 1:
        rows = output.reshape(videos * output.shape[1], *output.shape[2:])
    scores = score_vectors(rows, len(rows))
    return None if scores is None else scores.reshape(videos, -1, scores.shape[1])


def plan_averaging(
    views: NDArray[Any], batch_set: BatchSet, model_recipe: Recipe | None, remarks: Remarks
) -> Averaging:
    """Decide how to average one video's `views`: as the model's config says, else as the set's does."""
    known = (model_recipe, batch_set.parsed_recipe)
    recipes = [recipe for recipe in known if isinstance(recipe, VideoRecipe)]
    method = next((recipe.average_clips for recipe in recipes if recipe.average_clips), None)
    shape = batch_set.sample_shape
    are_frames = len(shape) == _FRAME_SET_AXES and len(views) == shape[0] > 1
    if are_frames and any(recipe.stored.get("averages_frames") for recipe in recipes):
        remarks.note(f"A video's scores are the mean of the logits of its {len(views):,} frames, as in TSN.")
        return Averaging(len(views), "logit")
    if are_frames and method == "prob":
        doubt(
            "frame-averaging",
            "The model scores single frames, whose softmax is averaged. mmaction2's heads join a clip's "
            "frames before the softmax, which gives other figures.",
            "Export the model with its head's consensus, or make a TSN's set again",
        )
    if len(views) == 1 or method is None:
        return Averaging(len(views), method)
    needs_softmax = method == "prob" and not are_probabilities(views)
    what = "softmax" if needs_softmax else "probabilities" if method == "prob" else "scores"
    remarks.note(
        f"A video's scores are the mean of the {what} of its {len(views):,} views (average_clips={method})."
    )
    return Averaging(len(views), method)


def average_views(output: NDArray[Any], videos: int, method: str | None) -> NDArray[Any]:
    """Average views into [videos, classes], from any shape that `view_scores` takes.

    `method` is the config's average_clips: "prob" is the mean of the views' softmax, and "score" the mean of
    their scores. "logit" is TSN's: the mean of the logits, even of a model that ends in a softmax. An output
    of [videos, classes] is averaged already, and is returned as it is.
    """
    scores = view_scores(output, videos)
    if scores is None:
        raise BinfeedError(
            f"{tensor_type(output.dtype, output.shape)} is not class scores for {counted(videos, 'video')}. "
            "Give [videos x views, classes], [videos, views, classes] or [videos, classes]."
        )
    if output.shape == (videos, scores.shape[2]):
        return output
    if method is None and scores.shape[1] > 1:
        raise BinfeedError(
            f"The model gives {scores.shape[1]:,} rows of scores a video, and the config does not say how to "
            "average them. Make the set or the model with --cfg-options model.cls_head.average_clips=prob, "
            "or =score (model.test_cfg.average_clips in a 0.x config)."
        )
    wide = scores.astype(np.float64)
    wide[~np.isfinite(wide)] = np.nan  # a softmax would hide minus infinity
    if method == "logit" and are_probabilities(wide):
        logits = np.log(np.maximum(wide, np.finfo(np.float32).smallest_subnormal))
        return np.asarray(softmax(logits.mean(axis=1)), np.float32)
    if method == "prob" and not are_probabilities(wide):
        wide = softmax(wide)
    return np.asarray(wide.mean(axis=1), np.float32)


def regroup(chunks: Iterable[NDArray[Any]], size: int) -> Iterator[NDArray[Any]]:
    """Yield the same rows, `size` at a time. The last group may be short."""
    held: list[NDArray[Any]] = []
    room = size
    for chunk in chunks:
        while len(chunk):
            held.append(chunk[:room])
            chunk, room = chunk[room:], room - len(held[-1])
            if not room:
                yield held[0] if len(held) == 1 else np.concatenate(held)
                held, room = [], size
    if held:
        yield np.concatenate(held)


def filled(batch: NDArray[Any], rows: int) -> NDArray[Any]:
    """Repeat the rows of a short batch until there are `rows`."""
    return batch if len(batch) == rows else np.resize(batch, (rows, *batch.shape[1:]))


class Feed:
    """A set as the rows of a model's batches. Each view of a video is one, if the input lacks their axis."""

    def __init__(
        self, batch_set: BatchSet, input_shape: tuple[int | None, ...], conversion: Conversion | None = None
    ) -> None:
        self.batch_set, self.conversion = batch_set, conversion
        shape = conversion.taken.sample_shape if conversion else batch_set.sample_shape
        self.splits_views = batch_set.is_video and len(input_shape) == len(shape)
        self.rows_a_sample, self.row_shape = (shape[0], shape[1:]) if self.splits_views else (1, shape)

    def first_rows(self, count: int) -> NDArray[Any]:
        """Read at most `count` rows. A stream decodes no more than those."""
        samples = -(-count // self.rows_a_sample)
        return self.rows(next(self.batch_set.read(samples, limit=samples)).data)[:count]

    def rows(self, samples: NDArray[Any]) -> NDArray[Any]:
        return self.conversion(samples) if self.conversion else samples.reshape(-1, *self.row_shape)
