"""Lists a dataset type from a 1.x config's custom_imports, by building it."""

from collections.abc import Mapping
from typing import Any

from binfeed.datasets.video.config import VideoConfig
from binfeed.errors import BinfeedError
from binfeed.openmmlab import import_custom_modules, library_fault, library_output_hidden, require_mmaction
from binfeed.text import printable

_OTHER_TASKS = {"keypoint", "audio_path", "gt_bboxes", "timestamp", "text", "annotations"}


def infos_of_own_type(config: VideoConfig, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    kind = printable(settings["type"])
    require_mmaction(f"A {kind}")
    with library_output_hidden():
        import_custom_modules(config.custom_imports)
        try:
            from mmaction.registry import DATASETS

            dataset = DATASETS.build(dict(settings))
            infos = [dataset.get_data_info(index) for index in range(len(dataset))]
        except Exception as error:
            raise BinfeedError(
                f"mmaction2 cannot build the {kind}: {library_fault(error)}. Correct the config or its data."
            ) from error
    for info in infos:
        if _OTHER_TASKS & info.keys() or not (info.get("filename") or info.get("frame_dir")):
            raise BinfeedError(
                f"A {kind}'s samples are not plain videos or folders of frames. "
                "Give a config for action recognition from RGB or flow."
            )
        if getattr(dataset, "multi_class", False):
            info["label"] = [index for index, is_set in enumerate(info["label"]) if is_set]
        elif hasattr(info.get("label"), "tolist"):
            info["label"] = info["label"].tolist()
    return infos
