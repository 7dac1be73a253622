"""An mmaction2 config's test set to a batch set."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from binfeed.batches.existing import check_location
from binfeed.batches.format import Record, Settings, Tail
from binfeed.batches.plan import Naming, Request, file_namer, make_plan
from binfeed.batches.writer import WriteOptions, write_set
from binfeed.core.errors import BinfeedError
from binfeed.core.extras import require_extra
from binfeed.core.progress import note, warn
from binfeed.core.text import printable, some_names
from binfeed.execution.processes import Processes
from binfeed.labels.tree import DEMO_MARKER
from binfeed.openmmlab.config import load_config
from binfeed.sources.selection import requirements_of, select_samples
from binfeed.tasks.preprocess_images import Preprocessed
from binfeed.video.config import VideoConfig, is_video_config, video_config, video_recipe
from binfeed.video.entries import VIDEO_SUFFIXES
from binfeed.video.listing import list_videos

_DEFAULT_OPTIONS = WriteOptions()
_NOUN = "video"


@dataclass(frozen=True, kw_only=True)
class PreprocessedVideo(Preprocessed):
    """`plain_because` tells why mmaction2's own transforms ran, and is None for the tuned path."""

    plain_because: str | None


def preprocess_video(
    config_name: str,
    out: Path,
    *,
    batch_size: int,
    cfg_options: Sequence[str] = (),
    ann_file: Path | None = None,
    data_root: Path | None = None,
    naming: Naming = "labels",
    tail: Tail = "short",
    exclude_file: Path | None = None,
    tuned: bool | None = None,
    time_limit_s: float | None = None,
    options: WriteOptions = _DEFAULT_OPTIONS,
) -> PreprocessedVideo:
    require_extra("openmmlab", "Preprocessing video")
    from binfeed.video.producer import Pipeline, VideoProducer, video_versions, with_sample_type

    config = _load(config_name, cfg_options, ann_file, data_root)
    listed = list_videos(config)
    dataset = listed.dataset
    label_file = Path(config.parts[0]["ann_file"])
    records, options = select_samples(
        dataset, options, label_file=label_file, exclude_file=exclude_file, suffixes=VIDEO_SUFFIXES
    )
    settings = Settings(
        sample_shape=(1,),  # until a video has been decoded
        dtype="float32",
        layout="",
        batch_size=batch_size,
        tail=tail,
        recipe=video_recipe(config),
        class_names=dataset.class_names,
        versions=video_versions(),
        demo=(dataset.root / DEMO_MARKER).exists(),
    )
    file_name = file_namer(naming, batch_size)
    # Whatever can be refused without decoding is refused first.
    request = Request(settings, records, frozenset(options.exclude), file_name, _NOUN)
    check_location(out, {file.name for file in make_plan(request).contents.files})
    _tell_of_surprises(settings, request.wanted, listed.infos.keys(), naming)

    pipeline, run = Pipeline(config, tuned), Processes(time_limit_s)
    producer, (dtype, shape, _) = with_sample_type(VideoProducer(pipeline, listed.infos), request.wanted, run)
    settings = replace(
        settings,
        sample_shape=shape,
        dtype=dtype,
        layout=_layout(settings.recipe["format"], shape),
        recipe={**settings.recipe, "views": shape[0]},
    )
    needs = requirements_of(dataset, video_versions)
    written = write_set(
        out, settings, records, producer, options, noun=_NOUN, file_name=file_name, run=run, needs=needs
    )
    return PreprocessedVideo(written, dataset.ignored, _NOUN, plain_because=pipeline.plain_because)


def _load(name: str, options: Sequence[str], ann_file: Path | None, data_root: Path | None) -> VideoConfig:
    config = load_config(name, options)
    if config.get("default_scope") and not is_video_config(config):
        raise BinfeedError(
            f"{printable(name)} is not an mmaction2 config. For images, use preprocess-images."
        )
    return video_config(config, ann_file=ann_file, data_root=data_root)


def _tell_of_surprises(
    settings: Settings, records: Sequence[Record], present: Collection[str], naming: str
) -> None:
    if settings.demo:
        note("This is only a demonstration, on a few generated clips. Give a config and a list of your own.")
    if unlabelled := [
        record.source for record in records if record.label is None and record.source in present
    ]:
        names = ", and the file names leave those labels out" if naming == "labels" else ""
        warn(f"No single label for {some_names(unlabelled)}, so the set gives no accuracy{names}.")


def _layout(input_format: str | None, shape: Sequence[int]) -> str:
    """FormatShape's N counts a video's views. Here that is V, and N counts the videos."""
    axes = (input_format or "").partition("_")[0]
    is_known = axes.startswith("N") and len(axes) == len(shape)
    return "NV" + (axes[1:] if is_known else "?" * (len(shape) - 1))
