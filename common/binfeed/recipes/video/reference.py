"""The reference path: a video through mmaction2's own transforms."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.datasets.dataset import MISSING
from binfeed.datasets.video.config import VideoConfig
from binfeed.datasets.video.randomness import seeded
from binfeed.errors import BinfeedError, BrokenSampleError
from binfeed.openmmlab import import_custom_modules, library_fault, library_output_hidden, require_mmaction
from binfeed.recipes.video.legacy_steps import legacy_step
from binfeed.recipes.video.preprocessor import build_preprocessor
from binfeed.recipes.video.rendered import Rendered
from binfeed.recipes.video.samplers import SAMPLERS, repeatable
from binfeed.recipes.video.steps import Results, Step, library_step
from binfeed.text import printable


class ReferenceRenderer:
    """Runs any pipeline. It seeds the global generators, so a process renders one video at a time."""

    def __init__(self, config: VideoConfig) -> None:
        require_mmaction("A video pipeline")
        with library_output_hidden():
            import_custom_modules(config.custom_imports)
        build = legacy_step if config.generation == "0.x" else _current_step
        self._steps = [(printable(step["type"]), build(step)) for step in config.pipeline]
        self._preprocess = build_preprocessor(config.preprocessor) if config.preprocessor else None

    def render(self, info: Mapping[str, Any]) -> Rendered:
        results, indices = deepcopy(dict(info)), []
        with library_output_hidden(), seeded(info, "pipeline"):
            for kind, step in self._steps:
                results = _run(kind, step, results)
                if "frame_inds" in results:
                    indices = np.ravel(results["frame_inds"]).tolist()
                if results.get("flip") and results.get("label") != info.get("label"):
                    raise BinfeedError(f"The step {kind} changes labels. Remove its flip_label_map.")
            tensor = np.ascontiguousarray(self._tensor(results))
        return Rendered(tensor.shape, tensor.dtype.name, indices, [tensor.reshape(-1).view(np.uint8).data])

    def _tensor(self, results: Results) -> NDArray[Any]:
        if self._preprocess is None and "imgs" in results:
            return np.asarray(results["imgs"])
        if self._preprocess and hasattr(results.get("inputs"), "numpy"):
            return self._preprocess(results)
        ending = "PackActionInputs, without collect_keys" if self._preprocess else "Collect and ToTensor"
        raise BinfeedError(
            f"The pipeline does not give one tensor of frames. It must decode them, and end with {ending}."
        )


def _current_step(step: Mapping[str, Any]) -> Step:
    built = library_step(step)
    return repeatable(built) if step["type"] in SAMPLERS else built


def _run(kind: str, step: Step, results: Results) -> Results:
    size = results.get("img_shape")
    try:
        outcome: Results | None = step(results)
    except KeyError as error:
        raise BinfeedError(
            f"The step {kind} needs {printable(error)}, which neither the dataset nor an earlier step gives. "
            "Check the order of the pipeline, and that it suits the dataset's type."
        ) from error
    except ImportError as error:
        raise BinfeedError(f"The step {kind} lacks a package: {library_fault(error)}.") from error
    except FileNotFoundError as error:
        raise BrokenSampleError(MISSING, f"no such file: {error.filename}") from error
    except MemoryError:
        raise
    except Exception as error:
        if size is None:
            raise BrokenSampleError("decode", f"{kind} fails: {library_fault(error)}") from error
        reason = f"{kind} fails on frames of {size[1]}x{size[0]}: {library_fault(error)}"
        raise BrokenSampleError("unsuitable", reason) from error
    if outcome is None:
        raise BrokenSampleError("unsuitable", f"{kind} rejects it")
    return outcome
