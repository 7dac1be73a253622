"""An mmpretrain config's validation set to a batch set."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from binfeed.batches.format import Settings, Tail
from binfeed.batches.writer import WriteOptions, write_set
from binfeed.core.errors import UsageError
from binfeed.labels.tree import IMAGE_SUFFIXES
from binfeed.openmmlab.config import load_config
from binfeed.openmmlab.dataset import list_mmpretrain
from binfeed.openmmlab.pipeline import (
    MmpretrainPipeline,
    MmpretrainProducer,
    mmpretrain_versions,
    validation_phase,
)
from binfeed.sources.selection import requirements_of, select_samples
from binfeed.tasks.preprocess_images import Preprocessed
from binfeed.video.config import is_video_config


def preprocess_mmpretrain(
    name: str,
    cfg_options: Sequence[str],
    data_root: Path | None,
    out: Path,
    *,
    batch_size: int,
    tail: Tail,
    file_format: Literal["bin", "ck"],
    exclude_file: Path | None,
    options: WriteOptions,
) -> Preprocessed:
    if file_format == "ck":
        raise UsageError("--format ck does not go with --config: CK's files need one of its own recipes.")
    config = load_config(name, cfg_options)
    if is_video_config(config):
        raise UsageError(f"{name} is an mmaction2 config. Give it to preprocess-video.")
    pipeline = MmpretrainPipeline(config)
    phase = validation_phase(config)
    listed = config[f"{phase}_dataloader"].dataset
    if data_root is not None:
        if "dataset" in listed or "datasets" in listed:
            raise UsageError(f"SRC cannot replace the data_root of a {listed.type}. Use --cfg-options.")
        listed.data_root = str(data_root)
    dataset = list_mmpretrain(config, phase)
    if data_root and not Path(os.path.abspath(dataset.root)).is_relative_to(os.path.abspath(data_root)):
        raise UsageError(
            f"SRC replaces the config's data_root, but its images are in {dataset.root} whatever that is. "
            f"Leave SRC out, or pass --cfg-options {phase}_dataloader.dataset.data_prefix=FOLDER."
        )
    label_file = (
        Path(listed.get("data_root") or "", listed.ann_file) if listed.get("ann_file") else Path(name)
    )
    records, options = select_samples(
        dataset, options, label_file=label_file, exclude_file=exclude_file, suffixes=IMAGE_SUFFIXES
    )
    settings = Settings(
        sample_shape=pipeline.sample_shape,
        dtype="float32",
        layout="nchw",
        batch_size=batch_size,
        tail=tail,
        recipe=pipeline.recipe,
        class_names=dataset.class_names,
        versions=pipeline.versions,
    )
    producer = MmpretrainProducer(dataset.root, pipeline)
    needs = requirements_of(dataset, mmpretrain_versions)
    return Preprocessed(write_set(out, settings, records, producer, options, needs=needs), dataset.ignored)
