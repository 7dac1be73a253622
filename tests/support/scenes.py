"""Generated pictures with COCO's labels, a detector's boxes for them, and pycocotools' mAP of those."""

import contextlib
import copy
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

import binfeed
from binfeed.batches.class_names import coco_ids
from binfeed.commands.preprocess import preprocess
from binfeed.commands.score import score
from binfeed.commands.sources import open_source
from binfeed.core.decoding import Decoding
from binfeed.data.labels.listing import Labelling
from binfeed.data.sources.options import SourceOptions
from binfeed.recipes.catalog import BY_NAME
from binfeed.runtime.vendors.files_runner import FileOptions

SIDE = 64
FIGURES = ("map", "map50", "map75", "map_small", "map_medium", "map_large")
ANIMALS = {"cat": 3, "dog": 5, "emu": 9}


@dataclass
class Scenes:
    """`found` is a good detector's [boxes, corners score label] for each picture, in the set's order."""

    folder: Path
    labels: dict
    batches: binfeed.BatchSet
    found: list

    @property
    def ids(self):
        return [each["id"] for each in self.labels["categories"]]

    def results(self, found=None):
        return [
            {
                "image_id": image["id"],
                "category_id": self.ids[int(label)],
                "bbox": [left, top, right - left, bottom - top],
                "score": confidence,
            }
            for image, rows in zip(self.labels["images"], found or self.found, strict=True)
            for left, top, right, bottom, confidence, label in rows.tolist()
        ]

    def expected(self, found=None):
        return pycocotools_figures(self.labels, self.results(found))

    def scored(self, name, found=None, batches=None, results=None, **decoding):
        """Make the run `name` of some boxes, through COCO's results JSON."""
        Path(f"{name}.json").write_text(json.dumps(self.results(found) if results is None else results))
        path = (batches or self.batches).path
        return score(Path(f"{name}.json"), path, Path(name), FileOptions(), decoding=Decoding(**decoding))

    def model(self, encode, found=None):
        """Make a function that knows each tensor, and gives `encode` its boxes in the tensor's pixels."""
        tensors = np.concatenate([batch.data for batch in self.batches])
        known = {}
        for tensor, sample, rows in zip(tensors, self.batches.samples, found or self.found, strict=True):
            known[tensor.tobytes()] = np.hstack([sample.geometry.to_tensor(rows[:, :4]), rows[:, 4:]])

        def detector(batch):
            each = [encode(known.get(tensor.tobytes(), np.zeros((0, 6)))) for tensor in batch]
            return {name: np.stack([outputs[name] for outputs in each]) for name in each[0]}

        return detector

    def unlabelled(self):
        return _set_of(self.folder / "images", None, self.folder / "unlabelled")


def make_scenes(folder, count, classes=ANIMALS, seed=0):
    """Each picture has up to 4 objects, one to a quarter, and some have none or a crowd."""
    random, ids = np.random.default_rng(seed), list(classes.values())
    (folder / "images").mkdir(parents=True)
    images, annotations, found = [], [], []
    for number in range(count):
        height, width = random.integers(200, 400, 2).tolist()
        picture = Image.fromarray(random.integers(0, 256, (3, 3, 3), np.uint8)).resize((width, height), 0)
        picture.save(folder / "images" / f"{number:03}.jpg")
        images.append(
            {"id": 1000 - number, "file_name": f"{number:03}.jpg", "height": height, "width": width}
        )
        rows, quarter = [], np.array([width, height]) / 2
        for place in range(0 if number % 10 == 9 else random.integers(2, 5)):
            size = quarter * random.uniform(0.15, 0.85)
            corner = quarter * (divmod(place, 2) + np.array(0.05))
            label, is_crowd = int(random.integers(len(ids))), number % 10 == 4 and not place
            box = {
                "bbox": [*corner.round(2), *size.round(2)],
                "area": 0.8 * size.prod(),
                "iscrowd": int(is_crowd),
            }
            annotations.append(
                {"id": len(annotations) + 1, "image_id": 1000 - number, "category_id": ids[label]} | box
            )
            corners = np.r_[corner, corner + size] + np.tile(size, 2) * random.uniform(-0.05, 0.05, 4)
            rows.append([*corners, random.uniform(0.05, 1), label])
        rows.append(
            [
                width * 0.46,
                height * 0.46,
                width * 0.52,
                height * 0.52,
                random.uniform(0.02, 0.4),
                random.integers(len(ids)),
            ]
        )
        found.append(np.array(rows))
    categories = [{"id": number, "name": name} for name, number in classes.items()]
    labels = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(labels))
    batches = _set_of(folder / "images", folder / "labels.json", folder / "set")
    assert list(batches.sources) == [image["file_name"] for image in images]
    return Scenes(folder, labels, batches, found)


def coco_scenes(folder, count):
    return make_scenes(folder, count, coco_ids())


def _set_of(images, labels, out):
    source = open_source(images, SourceOptions(labelling=Labelling(labels=labels)))
    recipe = BY_NAME["yolo"].with_changes({"size": (SIDE, SIDE)})
    return preprocess(source, out, recipe=recipe, batch_size=8).written.batch_set


def pycocotools_figures(labels, results):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = copy.deepcopy(labels)
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {name: value for name, value in zip(FIGURES, evaluation.stats, strict=False) if value >= 0}


def figures_of(run):
    return {name: figure.value for name, figure in run.results[0].figures.items()}
