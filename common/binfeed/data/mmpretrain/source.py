"""An mmpretrain config's dataset as a source, with the config's own pipeline."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from binfeed.core.errors import UsageError
from binfeed.data.images.checker import ImageChecker
from binfeed.data.images.decode import decoder_versions
from binfeed.data.images.loss import loss_check
from binfeed.data.labels.dataset import Dataset
from binfeed.data.mmpretrain.dataset import list_mmpretrain
from binfeed.data.mmpretrain.producer import MmpretrainProducer
from binfeed.data.sources.options import CHECKED_PHASE, CONFIG_FLAGS
from binfeed.data.sources.selection import requirements_of
from binfeed.data.sources.source import Checks, OutputSpec, Production, Source
from binfeed.recipes.openmmlab.config import Config, is_video_config, load_config
from binfeed.recipes.openmmlab.image_pipeline import MmpretrainPipeline, mmpretrain_versions, validation_phase


class MmpretrainSource(Source):
    """A target, if there is one, replaces the dataset's data_root."""

    kind = "a config for images"
    honours = CONFIG_FLAGS
    instead = "Change its dataset with --cfg-options, such as val_dataloader.dataset.data_root=FOLDER."

    def claims(self) -> bool:
        return not is_video_config(self._config)

    @cached_property
    def _config(self) -> Config:
        return load_config(self.name, self.options.cfg_options)

    @property
    def _phase(self) -> str:
        return self.options.phase or (CHECKED_PHASE if self.only_checking else validation_phase(self._config))

    @property
    def _dataset_settings(self) -> Any:
        return self._config[f"{self._phase}_dataloader"].dataset

    @cached_property
    def _pipeline(self) -> MmpretrainPipeline:
        return MmpretrainPipeline(self._config)

    def list_samples(self) -> Dataset:
        if not self.only_checking:
            _ = self._pipeline  # one that cannot make a set is refused before the data is read
        if self.target is None:
            return list_mmpretrain(self._config, self._phase)
        settings = self._dataset_settings
        if "dataset" in settings or "datasets" in settings:
            raise UsageError(f"SRC cannot replace the data_root of a {settings.type}. Use --cfg-options.")
        settings.data_root = str(self.target)
        dataset = list_mmpretrain(self._config, self._phase)
        if not Path(os.path.abspath(dataset.root)).is_relative_to(os.path.abspath(self.target)):
            raise UsageError(
                f"SRC replaces the config's data_root, but its images are in {dataset.root} whatever that "
                "is. Leave SRC out, or pass "
                f"--cfg-options {self._phase}_dataloader.dataset.data_prefix=FOLDER."
            )
        return dataset

    @property
    def label_file(self) -> Path:
        settings = self._dataset_settings
        if settings.get("ann_file"):
            return Path(settings.get("data_root") or "", settings.ann_file)
        return Path(self.name)

    def production(self, spec: OutputSpec) -> Production:
        pipeline = self._pipeline
        return Production(
            producer=MmpretrainProducer(self.dataset.root, pipeline),
            sample_shape=pipeline.sample_shape,
            dtype="float32",
            layout="nchw",
            recipe=pipeline.recipe,
            versions=pipeline.versions,
            needs=requirements_of(self.dataset, mmpretrain_versions),
        )

    def checks(self) -> Checks:
        checker = ImageChecker(self.dataset.root, loss_check(scales_16_bit=True))  # OpenCV will decode them
        needs = requirements_of(self.dataset, decoder_versions)
        return Checks(dataset=self.dataset, checker=checker, needs=needs)
