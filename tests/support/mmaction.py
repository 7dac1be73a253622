"""The test pipelines that mmaction2 ships, data for them, and mmaction2's own answers."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import xxhash
from PIL import Image

from binfeed.core.quiet import library_logs_hidden
from binfeed.recipes.openmmlab.config import import_mmaction_models, load_config
from binfeed.recipes.openmmlab.video_config import video_config

HAS_MMACTION = find_spec("mmaction") is not None


def recognition_configs(package=None):
    """`package` is the folder of an mmaction package. The default is the installed 1.x."""
    package = package or Path(find_spec("mmaction").origin).parent
    return sorted((package / ".mim" / "configs" / "recognition").rglob("*.py"))


@cache
def distinct_pipelines(package=None):
    """The paths of the configs with a test set, grouped by all that decides their bytes. Takes seconds."""
    groups = {}
    for path in recognition_configs(package):
        loaded = load_config(str(path))
        if not (loaded.get("test_dataloader") or loaded.get("data")):
            continue
        config = video_config(loaded)
        part = config.parts[0]
        reading = [part.get(key) for key in ("type", "modality", "start_index", "with_offset")]
        preprocessor = {**(config.preprocessor or {}), "blending": None}
        key = repr([reading, *(sorted(step.items()) for step in (*config.pipeline, preprocessor))])
        groups.setdefault(key, []).append(path)
    return list(groups.values())


def data_for(dataset, videos, folder):
    """(ann_file, data_root) for the files `videos`, in the form that the settings of a dataset ask for.

    `dataset` is one of `VideoConfig.parts`. Frames are extracted once for each `folder`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for label, video in enumerate(videos):
        if dataset["type"] == "VideoDataset":
            if not (folder / video.name).exists():
                (folder / video.name).symlink_to(video)
            lines.append(f"{video.name}{dataset['delimiter']}{label}")
            continue
        name, frames = _frame_folder(video, folder, dataset)
        counts = f"7 {frames - 7}" if dataset["with_offset"] else frames
        lines.append(f"{name} {counts} {label}")
    (folder / "list.txt").write_text("".join(f"{line}\n" for line in lines))
    return folder / "list.txt", folder


def _frame_folder(video, folder, dataset):
    """The red and green planes stand in for flow."""
    template, start, is_flow = dataset["filename_tmpl"], dataset["start_index"], dataset["modality"] == "Flow"
    pictures = _pictures(video, folder, is_flow)
    name = f"{video.name}-{xxhash.xxh32_hexdigest(repr((template, start, is_flow)).encode())}"
    if not (folder / name).exists():
        (folder / name).mkdir()
        for number, files in enumerate(pictures, start):
            for axis, file in zip("xy", files, strict=False):
                link = template.format(axis, number) if is_flow else template.format(number)
                (folder / name / link).hardlink_to(file)
    return name, len(pictures)


@cache
def _pictures(video, folder, is_flow):
    import av

    store = folder / f"{video.name}-{'flow' if is_flow else 'rgb'}"
    store.mkdir()
    pictures = []
    with av.open(str(video)) as container:
        for number, frame in enumerate(container.decode(video=0)):
            image = Image.fromarray(frame.to_ndarray(format="rgb24"))
            planes = image.split()[:2] if is_flow else [image]
            pictures.append([store / f"{number}-{index}.jpg" for index in range(len(planes))])
            for plane, path in zip(planes, pictures[-1], strict=True):
                plane.save(path)
    return pictures


def mmaction_dataset(config, ann_file, data_root):
    """mmaction2 1.x's own test set for a loaded config. Of joined datasets, the first."""
    from mmaction.registry import DATASETS
    from mmengine import DefaultScope

    settings = config.to_dict()["test_dataloader"]["dataset"]
    settings = settings.get("datasets", [settings])[0]
    prefix = {"video" if settings["type"] == "VideoDataset" else "img": str(data_root)}
    with library_logs_hidden(), DefaultScope.overwrite_default_scope("mmaction"):
        return DATASETS.build({**settings, "ann_file": str(ann_file), "data_prefix": prefix})


def mmaction_answers(config, ann_file, data_root):
    """(shape, dtype, checksum) for each video, as a 1.x model receives it from its real preprocessor."""
    import_mmaction_models()
    from mmaction.registry import MODELS
    from mmengine.dataset import pseudo_collate

    settings = config.to_dict().get("model", {}).get("data_preprocessor") or {}
    preprocessor = MODELS.build({"type": "ActionDataPreprocessor", **settings})
    dataset = mmaction_dataset(config, ann_file, data_root)
    answers = []
    for index in range(len(dataset)):
        tensor = preprocessor(pseudo_collate([dataset[index]]), False)["inputs"][0].contiguous().numpy()
        answers.append((tensor.shape, tensor.dtype.name, xxhash.xxh3_64_hexdigest(tensor.data)))
    return answers


def answer(rendered):
    """The same three for what a renderer gives."""
    checksum = xxhash.xxh3_64()
    for chunk in rendered.chunks:
        checksum.update(chunk)
    return tuple(rendered.shape), rendered.dtype, checksum.hexdigest()


def binfeed_answers(config):
    """For a VideoConfig, the answers of each path that covers it: "reference", and perhaps "tuned"."""
    from binfeed.data.video.listing import list_videos
    from binfeed.data.video.tuned import tuned_renderer
    from binfeed.recipes.openmmlab.video_pipeline import ReferenceRenderer

    listed = list_videos(config)
    assert not listed.dataset.faults
    renderers = {"reference": ReferenceRenderer(config), "tuned": tuned_renderer(config)}
    return {
        path: [answer(renderer.render(info)) for info in listed.infos.values()]
        for path, renderer in renderers.items()
        if not isinstance(renderer, str)
    }
