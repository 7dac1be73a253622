"""Videos as sources: an mmaction2 config's dataset, and a plain folder, which can only be checked."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from binfeed.core.doubts import doubt
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.execution.processes import Processes
from binfeed.core.extras import require_extra
from binfeed.core.progress import note
from binfeed.core.text import counted, printable, some_names
from binfeed.data.labels.dataset import Dataset
from binfeed.data.labels.tree import DEMO_MARKER, IMAGE_SUFFIXES
from binfeed.data.sources.options import CHECKED_PHASE, CONFIG_FLAGS, LABEL_FLAGS
from binfeed.data.sources.selection import requirements_of
from binfeed.data.sources.source import Checks, OutputSpec, Production, Source
from binfeed.data.video.entries import VIDEO_SUFFIXES
from binfeed.data.video.listing import VideoDataset, list_video_folder, list_videos
from binfeed.recipes.openmmlab.config import Config, is_video_config, load_config
from binfeed.recipes.openmmlab.video_config import (
    MisplacedError,
    VideoConfig,
    random_steps,
    video_config,
    video_recipe,
)

_EVALUATED_PHASE = "test"
_GLANCE_FILES = 2000
_GLANCE_FOLDERS = 2000


class _VideoSource(Source):
    """What the sources of videos share. Videos are decoded in processes, so that a hung one can be ended."""

    command = "preprocess-video"
    unit = "video"
    suffixes = VIDEO_SUFFIXES
    default_batch_size = 1  # one video's views can take 100 MB
    default_tail = "short"

    @abstractmethod
    def _list_videos(self) -> VideoDataset: ...

    @cached_property
    def _videos(self) -> VideoDataset:
        return self._list_videos()

    def list_samples(self) -> Dataset:
        dataset = self._videos.dataset
        return replace(dataset, demo=(dataset.root / DEMO_MARKER).exists())

    def _config_to_run(self) -> VideoConfig | None:
        """Give the config whose pipeline is checked too, as its decoder may fail where PyAV does not."""
        return None

    def checks(self) -> Checks:
        dataset, config = self.dataset, self._config_to_run()
        require_extra("openmmlab", "Checking videos")
        from binfeed.data.video.producer import video_checks  # it needs the extra

        return video_checks(dataset, self._videos.infos, config, Processes(self.options.time_limit_s))


class VideoFolder(_VideoSource):
    kind = "a folder of videos"
    honours = (*LABEL_FLAGS, "--time-limit")

    def claims(self) -> bool:
        """Whether videos outnumber images among the first files, as either may have a few of the other."""
        videos = images = 0
        for visited, (_, folders, files) in enumerate(os.walk(self.path, followlinks=True)):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            names = [name.lower() for name in files if not name.startswith(".")]
            videos += sum(name.endswith(VIDEO_SUFFIXES) for name in names)
            images += sum(name.endswith(IMAGE_SUFFIXES) for name in names)
            if videos + images >= _GLANCE_FILES or visited >= _GLANCE_FOLDERS:
                break
        return videos > 0 and videos >= images

    def _list_videos(self) -> VideoDataset:
        labelling = self.options.labelling
        try:
            videos = list_video_folder(self.path, labelling)
        except MisplacedError as error:
            remedy = "Give the folder that the list's paths start from, and the list as --labels."
            raise BinfeedError(error.fault + remedy) from error
        if not (labelling.labels or videos.dataset.class_names) and (flags := labelling.flags()):
            raise UsageError(
                f"{self.name} has no class folders, so {flags[0]} would have no effect. "
                "Leave that out, or give a list as --labels."
            )
        return videos


class VideoConfigSource(_VideoSource):
    """A target stands for --data-root, and --labels for --ann-file."""

    kind = "an mmaction2 config"
    honours = (*CONFIG_FLAGS, *LABEL_FLAGS, "--ann-file", "--data-root", "--time-limit")
    decodes_to_plan = True

    def claims(self) -> bool:
        return is_video_config(self._loaded)

    @cached_property
    def _loaded(self) -> Config:
        return load_config(self.name, self.options.cfg_options)

    @property
    def _phase(self) -> str:
        return self.options.phase or (CHECKED_PHASE if self.only_checking else _EVALUATED_PHASE)

    @cached_property
    def _config(self) -> VideoConfig:
        options = self.options
        if options.ann_file and options.labelling.labels:
            raise UsageError("--labels and --ann-file both name the list of videos. Give one of them.")
        if self._loaded.get("default_scope") and not self.claims():
            raise BinfeedError(
                f"{printable(self.name)} is not an mmaction2 config. For images, use preprocess-images."
            )
        return video_config(
            self._loaded,
            phase=self._phase,
            ann_file=options.ann_file or options.labelling.labels,
            data_root=options.data_root or self.target,
        )

    def _list_videos(self) -> VideoDataset:
        try:
            self._require_fixed_steps()
            return list_videos(self._config, replace(self.options.labelling, labels=None))
        except MisplacedError as error:
            if self.target:
                remedy = "Give the list as --labels, and the folder that its paths start from."
            elif self.only_checking:
                remedy = (
                    f"Give the {self._phase} set's list and folder as --ann-file and --data-root, "
                    "or check another set with --phase."
                )
            else:
                raise
            raise BinfeedError(error.fault + remedy) from error

    def _require_fixed_steps(self) -> None:
        if self._phase != "train" and (names := random_steps(self._config.pipeline)):
            doubt(
                "random-pipeline",
                f"The {self._phase} pipeline draws random numbers, in {some_names(names)}. binfeed seeds "
                "them by each video's name, so its own runs agree, but mmaction2 draws others.",
                "Give a sampler test_mode=True and take other such steps out",
            )

    @property
    def label_file(self) -> Path:
        return Path(self._config.parts[0]["ann_file"])

    def production(self, spec: OutputSpec) -> Production:
        from binfeed.data.video.producer import Pipeline, VideoProducer, video_versions, with_sample_type

        recipe, versions = video_recipe(self._config), video_versions()
        self._remark_on(spec)
        pipeline, run = Pipeline(self._config, spec.tuned), Processes(self.options.time_limit_s)
        unprobed = VideoProducer(pipeline, self._videos.infos)
        producer, (dtype, shape, _) = with_sample_type(unprobed, spec.records, run)
        path = "the tuned path, which covers this pipeline"
        if pipeline.plain_because:
            path = f"mmaction2's own transforms, because {printable(pipeline.plain_because)}"
        return Production(
            producer=producer,
            sample_shape=shape,
            dtype=dtype,
            layout=_layout(recipe["format"], shape),
            recipe={**recipe, "views": shape[0]},
            versions=versions,
            needs=requirements_of(self.dataset, video_versions),
            run=run,
            method=f"{counted(shape[0], 'view')} a video, by {path}.",
        )

    def _remark_on(self, spec: OutputSpec) -> None:
        if self.dataset.demo:
            note(
                "This is only a demonstration, on a few generated clips. "
                "Give a config and a list of your own."
            )
        present = [one for one in spec.records if one.source in self._videos.infos]
        if unlabelled := [one.source for one in present if one.label is None]:
            names = ", and the file names leave those labels out" if spec.naming == "labels" else ""
            finding = f"No single label for {some_names(unlabelled)}, so the set gives no accuracy{names}."
            if len(unlabelled) == len(present):
                note(finding)
            else:
                doubt("missing-labels", finding, "Label them or name them in --exclude FILE")

    def _config_to_run(self) -> VideoConfig | None:
        return self._config if self._phase == _EVALUATED_PHASE else None


def _layout(input_format: str | None, shape: Sequence[int]) -> str:
    """Name the set's axes. FormatShape's N counts a video's views; here that is V, and N the videos."""
    axes = (input_format or "").partition("_")[0]
    is_known = axes.startswith("N") and len(axes) == len(shape)
    return "NV" + (axes[1:] if is_known else "?" * (len(shape) - 1))
