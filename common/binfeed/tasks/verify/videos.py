"""Videos as a target: a folder, a list, or an mmaction2 config's dataset."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from binfeed.core.errors import BinfeedError
from binfeed.core.extras import require_extra
from binfeed.execution.processes import Processes
from binfeed.labels.dataset import Dataset
from binfeed.labels.tree import IMAGE_SUFFIXES, walk_files
from binfeed.sources.selection import requirements_of
from binfeed.tasks.verify.checking import EXCLUDE_THEM, Target
from binfeed.video.config import VIDEOS, MisplacedError, VideoConfig, video_config
from binfeed.video.entries import VIDEO_SUFFIXES
from binfeed.video.listing import list_videos

if TYPE_CHECKING:
    from mmengine import Config

    from binfeed.video.producer import Pipeline

_PROBED_VIDEOS = 8
_GLANCE_FILES = 2000
_GLANCE_FOLDERS = 2000


def holds_videos(root: Path) -> bool:
    """Whether videos outnumber images among the first files, as either may have a few of the other."""
    videos = images = 0
    for visited, (_, folders, files) in enumerate(os.walk(root, followlinks=True)):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        names = [name.lower() for name in files if not name.startswith(".")]
        videos += sum(name.endswith(VIDEO_SUFFIXES) for name in names)
        images += sum(name.endswith(IMAGE_SUFFIXES) for name in names)
        if videos + images >= _GLANCE_FILES or visited >= _GLANCE_FOLDERS:
            break
    return videos > 0 and videos >= images


def video_folder_target(root: Path, labels: Path | None, time_limit_s: float | None) -> Target:
    """A list is read as preprocess-video reads --ann-file. Without one, there are no labels."""
    if labels:
        try:
            listed = list_videos(_config_of_list(root, labels))
        except MisplacedError as error:
            remedy = "Give the folder that the list's paths start from, and the list as --labels."
            raise BinfeedError(error.fault + remedy) from error
        return _target(listed.dataset, listed.infos, time_limit_s)
    tree = walk_files(root, VIDEO_SUFFIXES)
    return _target(Dataset(root, tree.images, (), tree.ignored, tree.demo), {}, time_limit_s)


def video_config_target(
    config: "Config", phase: str, time_limit_s: float | None, *, ann_file: Path | None, data_root: Path | None
) -> Target:
    """The test set also goes through the pipeline, whose decoder may fail where PyAV does not."""
    try:
        settings = video_config(config, phase=phase, ann_file=ann_file, data_root=data_root)
        listed = list_videos(settings)
    except MisplacedError as error:
        raise BinfeedError(
            f"{error.fault}Give the {phase} set's list and folder as --ann-file and --data-root, "
            "or check another set with --phase."
        ) from error
    return _target(listed.dataset, listed.infos, time_limit_s, settings if phase == "test" else None)


def _target(
    dataset: Dataset,
    infos: Mapping[str, Mapping[str, Any]],
    time_limit_s: float | None,
    to_run: VideoConfig | None = None,
) -> Target:
    require_extra("openmmlab", "Checking videos")
    from binfeed.video.checker import VideoChecker
    from binfeed.video.producer import Pipeline, video_versions

    pipeline, run = Pipeline(to_run, None) if to_run else None, Processes(time_limit_s)
    return Target(
        dataset,
        VideoChecker(dataset.root, infos, pipeline),
        "video",
        EXCLUDE_THEM,
        chunk_records=1,
        run=run,
        needs=requirements_of(dataset, video_versions),
        worker_bytes=_worker_bytes(pipeline, dataset, infos, run) if pipeline else 0,
    )


def _worker_bytes(
    pipeline: "Pipeline", dataset: Dataset, infos: Mapping[str, Mapping[str, Any]], run: Processes
) -> int:
    """mmaction2's own transforms hold whole tensors, whose size only a video can tell."""
    from binfeed.video.producer import VideoProducer, with_sample_type

    if pipeline.plain_because:
        with suppress(BinfeedError):  # the check itself will say what is wrong
            probed, _ = with_sample_type(
                VideoProducer(pipeline, infos), dataset.records[:_PROBED_VIDEOS], run
            )
            return probed.working_bytes
    return 0


def _config_of_list(root: Path, labels: Path) -> VideoConfig:
    dataset = {
        "type": VIDEOS,
        "ann_file": str(labels),
        "prefix": str(root),
        "modality": "RGB",
        "start_index": 0,
        "delimiter": " ",
        "multi_class": False,
        "num_classes": None,
        "indices": None,
    }
    return VideoConfig(
        name=labels.stem,
        generation="1.x",
        dataset=dataset,
        pipeline=[],
        preprocessor=None,
        average_clips=None,
        num_classes=None,
    )
