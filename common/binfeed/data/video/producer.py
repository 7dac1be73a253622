"""Makes a batch set's rows from videos, or checks them. Decoders hang and crash, so workers are processes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

from binfeed.batches.format import DTYPES, Record, SampleExtras
from binfeed.batches.producer import Write
from binfeed.core.errors import BinfeedError, BrokenSampleError, UsageError
from binfeed.core.execution.sample_timeout import restart_clock, working_on
from binfeed.core.execution.threads import UnitRunner
from binfeed.core.extras import import_cv2
from binfeed.core.progress import progress
from binfeed.core.text import reason_table, tensor_type
from binfeed.data.labels.dataset import Dataset
from binfeed.data.sources.selection import requirements_of
from binfeed.data.sources.source import CheckResult, Checks
from binfeed.data.video.damage import FrameFolder, decode_every_frame, require_intact_video, unchanged_video
from binfeed.recipes.openmmlab.video_config import VideoConfig
from binfeed.recipes.openmmlab.video_pipeline import ReferenceRenderer
from binfeed.recipes.openmmlab.video_steps import Rendered, Renderer

_PURPOSE = "Preprocessing video"
_PROBED_VIDEOS = 8
_DECODER_BYTES = 256 << 20
_PLAIN_BYTES_PER_VALUE = 12  # two float32 copies of the tensor, and the frames that it is made of


class SampleType(NamedTuple):
    """The type and shape of tensor that the video `source` gave, and so that every other must give."""

    dtype: str
    shape: tuple[int, ...]
    source: str


class Pipeline:
    """A config's renderer: the tuned one where it covers the config, else mmaction2's own transforms.

    `tuned` forces the choice. `plain_because` says why the tuned path was not taken, and is None if it was. A
    pipeline pickles as its arguments, and is built anew in each worker.
    """

    def __init__(self, config: VideoConfig, tuned: bool | None) -> None:
        self._arguments = config, tuned
        # The workers fill the cores, and a fork must not inherit a pool of threads.
        import_cv2(_PURPOSE).setNumThreads(1)
        from binfeed.data.video.tuned import tuned_renderer  # it needs OpenCV

        found = None if tuned is False else tuned_renderer(config)
        if tuned and isinstance(found, str):
            raise UsageError(f"The tuned path does not cover {found}. Leave --tuned out.")
        self.plain_because: str | None = None
        if found is None or isinstance(found, str):
            self.plain_because = f"the tuned path does not cover {found}" if found else "--plain was given"
            found = ReferenceRenderer(config)
        self.renderer: Renderer = found

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, self._arguments


@dataclass(frozen=True)
class VideoProducer:
    """Checks each video, runs it through the pipeline, and streams its tensor into a batch file.

    `infos` are what mmaction2 hands to its pipeline, by source. `known_broken` need no second look.
    """

    pipeline: Pipeline
    infos: Mapping[str, Mapping[str, Any]]
    sample_type: SampleType | None = None
    known_broken: Mapping[str, BrokenSampleError] = field(default_factory=dict)

    @property
    def working_bytes(self) -> int:
        """A worker's memory, estimated generously. The tuned path holds 8-bit frames, never a tensor."""
        if not self.sample_type:
            return 0
        value_bytes = _PLAIN_BYTES_PER_VALUE if self.pipeline.plain_because else 1
        return _DECODER_BYTES + math.prod(self.sample_type.shape) * value_bytes

    def prepare(self, sample_count: int) -> None:
        """There is nothing to load."""

    def check(self, record: Record) -> None:
        with working_on(record.source):
            self._render(record)

    def probe(self, record: Record) -> SampleType:
        with working_on(record.source):
            rendered = self._render(record)
        return SampleType(rendered.dtype, tuple(rendered.shape), record.source)

    def stream(self, record: Record, write: Write) -> SampleExtras:
        with working_on(record.source):
            rendered = self._render(record)
            for chunk in rendered.chunks:
                write(chunk)
        return {"frame_indices": rendered.frame_indices}

    def _render(self, record: Record) -> Rendered:
        if record.source in self.known_broken:
            raise self.known_broken[record.source]
        if (info := self.infos.get(record.source)) is None:
            raise BrokenSampleError("missing", "missing")
        if "frame_dir" in info:
            folder = FrameFolder.of(info)
            folder.require_all_frames()
            try:
                rendered = self.pipeline.renderer.render(info)
            except BrokenSampleError:
                folder.decode_every_frame()  # its error names the frame
                raise
            folder.require_whole(rendered.frame_indices)
        else:
            require_intact_video(unchanged_video(info, record))
            rendered = self.pipeline.renderer.render(info)
        if (usual := self.sample_type) and (rendered.dtype, tuple(rendered.shape)) != usual[:2]:
            gives, should = tensor_type(rendered.dtype, rendered.shape), tensor_type(*usual[:2])
            raise BrokenSampleError("shape", f"gives {gives}, and {usual.source} gave {should}")
        return rendered


@dataclass(frozen=True)
class VideoChecker:
    """Checks videos and folders of frames by the rules that preprocessing has, and decodes every frame.

    A source is looked up in `infos`, or else is a file under `root`. If there is a `pipeline`, each video is
    also run through it, with that pipeline's own decoder.
    """

    root: Path
    infos: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    pipeline: Pipeline | None = None

    def check(self, record: Record) -> CheckResult:
        info = self.infos.get(record.source) or {"filename": self.root / record.source}
        with working_on(record.source):
            if "frame_dir" in info:
                folder = FrameFolder.of(info)
                folder.require_all_frames()
                result = CheckResult(folder.decode_every_frame())
            else:
                path = unchanged_video(info, record)
                result = CheckResult(require_intact_video(path), decode_every_frame(path))
            if self.pipeline:
                restart_clock()
                self.pipeline.renderer.render(info)
        return result


def video_checks(
    dataset: Dataset, infos: Mapping[str, Mapping[str, Any]], config: VideoConfig | None, run: UnitRunner
) -> Checks:
    """Give the checks of a dataset of videos. With a `config`, they include its pipeline."""
    pipeline, worker_bytes = Pipeline(config, None) if config else None, 0
    if pipeline and pipeline.plain_because:  # only a video tells the memory that mmaction2's transforms take
        with suppress(BinfeedError):  # the check itself will say what is wrong
            probed, _ = with_sample_type(
                VideoProducer(pipeline, infos), dataset.records[:_PROBED_VIDEOS], run
            )
            worker_bytes = probed.working_bytes
    return Checks(
        dataset=dataset,
        checker=VideoChecker(dataset.root, infos, pipeline),
        chunk_records=1,
        worker_bytes=worker_bytes,
        needs=requirements_of(dataset, video_versions),
        run=run,
    )


def with_sample_type(
    producer: VideoProducer, records: Sequence[Record], run: UnitRunner
) -> tuple[VideoProducer, SampleType]:
    """Learn the sample type from the first readable video, and give a producer that holds the rest to it.

    That producer also remembers the broken videos before it, so that none is tried twice.
    """
    broken: dict[str, BrokenSampleError] = {}
    try:
        with progress("Looking for a sound video", len(records), "videos") as advance:

            def collect(outcome: SampleType | tuple[str, BrokenSampleError]) -> None:
                if isinstance(outcome, SampleType):
                    raise _SearchEnded(outcome)
                broken[outcome[0]] = outcome[1]
                advance(1)

            # One worker, so that the same video decides each time.
            run(partial(_probe, producer), records, workers=1, collect=collect)
    except _SearchEnded as found:
        first: SampleType = found.args[0]
    else:
        raise BinfeedError(
            f"No video can be read:\n{reason_table(list(broken.items()))}\n"
            "Fix them, or check that the config's pipeline suits them."
        )
    if first.dtype not in DTYPES or not (first.shape and all(first.shape)):
        raise BinfeedError(
            f"The pipeline gives {tensor_type(first.dtype, first.shape)} for {first.source}, and a batch set "
            f"holds tensors of {' or '.join(DTYPES)} that are not empty. Change the pipeline."
        )
    return replace(producer, sample_type=first, known_broken=broken), first


def video_versions() -> dict[str, str]:
    """Give the versions of the libraries that could change a set's bytes."""
    versions = {"opencv": str(import_cv2(_PURPOSE).__version__)}
    for package in ("decord", "av", "mmaction2"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


class _SearchEnded(Exception):  # noqa: N818
    """Raised with the first readable video's SampleType, to stop the workers."""


def _probe(producer: VideoProducer, record: Record) -> SampleType | tuple[str, BrokenSampleError]:
    try:
        return producer.probe(record)
    except BrokenSampleError as error:
        return record.source, error
