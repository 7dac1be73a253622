"""CK's environment variables: their names, and their values as types, with errors that name them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from binfeed.core.errors import UsageError

Names = str | tuple[str, ...]
"""A variable, or several of which the first that is set counts."""

MODEL = "CK_ENV_TENSORRT_MODEL_FILENAME"
PLUGIN = ("CK_ENV_TENSORRT_PLUGIN_PATH", "ML_MODEL_TENSORRT_PLUGIN")
OUTPUT_NAME = ("CK_ENV_ONNX_MODEL_OUTPUT_LAYER_NAME", "CK_ENV_TENSORFLOW_MODEL_OUTPUT_LAYER_NAME")
MODEL_TYPE = "ML_MODEL_DATA_TYPE"
USE_DLA = "ML_MODEL_USE_DLA"
MAX_BATCH_SIZE = "ML_MODEL_MAX_BATCH_SIZE"
CUDA_DEVICE = "CUDA_DEVICE"

RESULTS = "CK_RESULTS_DIR"
SILENT = "CK_SILENT_MODE"
BATCH_COUNT = "CK_BATCH_COUNT"
BATCH_SIZE = "CK_BATCH_SIZE"
SKIP = "CK_SKIP_IMAGES"
SINGLE_IMAGE = "CK_IMAGE_FILE"
LOADGEN = "CK_LOADGEN_SUPPORT"

HEIGHT = ("ML_MODEL_IMAGE_HEIGHT", "CK_ENV_ONNX_MODEL_IMAGE_HEIGHT", "CK_ENV_TENSORFLOW_MODEL_IMAGE_HEIGHT")
WIDTH = ("ML_MODEL_IMAGE_WIDTH", "CK_ENV_ONNX_MODEL_IMAGE_WIDTH", "CK_ENV_TENSORFLOW_MODEL_IMAGE_WIDTH")
CHANNELS = "ML_MODEL_IMAGE_CHANNELS"
LAYOUT = "ML_MODEL_DATA_LAYOUT"
BGR = "ML_MODEL_COLOUR_CHANNELS_BGR"
INPUT_TYPE = "ML_MODEL_INPUT_DATA_TYPE"
NORMALISE = "ML_MODEL_NORMALIZE_DATA"
LOWER = "ML_MODEL_NORMALIZE_LOWER"
UPPER = "ML_MODEL_NORMALIZE_UPPER"
SUBTRACT_MEAN = "ML_MODEL_SUBTRACT_MEAN"
MEANS = "ML_MODEL_GIVEN_CHANNEL_MEANS"
STDS = "ML_MODEL_GIVEN_CHANNEL_STDS"
NORMALISATION = (NORMALISE, LOWER, UPPER, SUBTRACT_MEAN, MEANS, STDS)

CLASS_NAMES = "CK_CAFFE_IMAGENET_SYNSET_WORDS_TXT"
AUX = "CK_ENV_DATASET_IMAGENET_AUX"
IMAGES = "CK_ENV_DATASET_IMAGENET_PREPROCESSED_DIR"
IMAGE_LIST = "CK_ENV_DATASET_IMAGENET_PREPROCESSED_SUBSET_FOF"
DISK_TYPE = "CK_ENV_DATASET_IMAGENET_PREPROCESSED_DATA_TYPE"
EXTENSION = "CK_ENV_DATASET_IMAGENET_PREPROCESSED_NEW_EXTENSION"

_ON = ("YES", "yes", "ON", "on", "1")
_OFF = ("no", "off", "0", "false", "")
_LARGEST_COUNT = 1_000_000_000


@dataclass(frozen=True)
class Variables:
    """Reads CK's variables. An empty value counts as not set, except that it turns a switch off."""

    values: Mapping[str, str]

    def found(self, names: Names) -> str | None:
        candidates = (names,) if isinstance(names, str) else names
        return next((name for name in candidates if self.values.get(name, "").strip()), None)

    def filled(self, fallbacks: Mapping[Names, object]) -> "Variables":
        """Give a copy with each fallback that is not None, where its variable is not set."""
        added = {
            names if isinstance(names, str) else names[0]: str(value)
            for names, value in fallbacks.items()
            if value is not None and not self.found(names)
        }
        return Variables({**self.values, **added})

    def text(self, names: Names) -> str | None:
        name = self.found(names)
        return self.values[name] if name else None

    def path(self, names: Names) -> Path | None:
        text = self.text(names)
        return Path(text) if text else None

    def switch(self, name: str, *, default: bool = False) -> bool:
        value = self.values.get(name)
        if value is None:
            return default
        if value not in _ON and value.lower() not in _OFF:
            raise self.wrong(name, f"NO, as CK would read it, or to one of {', '.join(_ON)}")
        return value in _ON

    def count(self, names: Names, default: int, *, lowest: int = 1) -> int:
        if not (name := self.found(names)):
            return default
        try:
            count = int(self.values[name])
        except ValueError:
            count = lowest - 1
        if not lowest <= count <= _LARGEST_COUNT:
            raise self.wrong(name, f"a whole number from {lowest} to {_LARGEST_COUNT:,}")
        return count

    def numbers(self, name: str, count: int = 1) -> tuple[float, ...]:
        """Read `count` numbers or one for all, or none where the variable is not set."""
        words = self.values.get(name, "").split()
        try:
            numbers = tuple(map(float, words))
        except ValueError:
            numbers = (math.nan,)
        if len(numbers) not in (0, 1, count) or not all(map(math.isfinite, numbers)):
            raise self.wrong(name, "a number" if count == 1 else f"{count} numbers with spaces between them")
        return numbers

    def dtype(self, name: str, default: str) -> np.dtype[Any]:
        try:
            dtype = np.dtype((self.text(name) or default).strip())
        except (TypeError, ValueError, SyntaxError):
            dtype = np.dtype(object)
        if dtype.kind not in "fiu":
            raise self.wrong(name, "a NumPy number type, such as float32, float16, int8 or uint8")
        return dtype

    def wrong(self, name: str, expected: str) -> UsageError:
        return UsageError(f"{name} is {self.values.get(name, '')!r}. Set it to {expected}.")
