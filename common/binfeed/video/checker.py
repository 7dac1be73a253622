"""Checks a video by the rules that preprocessing has, and then decodes all of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from binfeed.batches.format import Record
from binfeed.execution.sample_timeout import restart_clock, working_on
from binfeed.sources.checker import CheckResult
from binfeed.video.damage import FrameFolder, decode_every_frame, require_intact_video, unchanged_video
from binfeed.video.producer import Pipeline


@dataclass(frozen=True)
class VideoChecker:
    """Checks videos and folders of frames for verify-dataset.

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
