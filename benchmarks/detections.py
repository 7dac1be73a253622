"""A verdict on the boxes of as many pictures as COCO validates on, against pycocotools."""

import json
from pathlib import Path
from typing import Any

import click
import numpy as np
import simplejpeg

from benchmarks.race import Bench, Contender, baseline, binfeed, print_table, race, run_once

_PICTURES, _CLASSES, _SIDE = 5_000, 80, 256
_OBJECTS, _NEAR_EACH, _BOXES = 7, 6, 300  # in a picture
_MOST_DIFFERENCE = 1e-4


def run(bench: Bench) -> None:
    folder = bench.folder / "detections"
    _write_data(folder)
    labels, batches = folder / "labels.json", folder / "set"
    making = binfeed("preprocess_images", folder / "images", "--labels", labels, "--size", 8, "-o", batches)
    run_once(bench, Contender("preprocess-images", [*making, "--batch-size", 250]))
    scoring = [
        Contender(
            f"score {side}",
            binfeed("score", folder / f"{side}.json", "--batches", batches, "-o", folder / side),
        )
        for side in ("reference", "port")
    ]
    contenders = [
        Contender(
            "pycocotools, one mAP",
            baseline("pycocotools_map", labels, folder / "port.json", folder / "map"),
            is_slow=True,
        ),
        *scoring,
        Contender(
            "compare", binfeed("compare", folder / "reference", folder / "port", "-o", bench.out), exit_code=1
        ),
    ]
    race(bench, contenders, warm_up=scoring[:1])
    print_table(f"{_PICTURES:,} pictures with {_BOXES} boxes each", contenders)
    ours = json.loads((folder / "port" / "report.json").read_text())["results"][0]["map"]
    if abs(ours - (theirs := float((folder / "map").read_text()))) > _MOST_DIFFERENCE:
        raise click.ClickException(f"The mAP is {ours}, and pycocotools' {theirs}.")
    click.echo(f"  The same mAP as pycocotools: {ours:.2%}.")


def _write_data(folder: Path) -> None:
    """Write pictures of noise, their labels, and the results of a reference and of a less precise port."""
    random = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    images = [{"id": n, "file_name": f"{n}.jpg", "height": _SIDE, "width": _SIDE} for n in range(_PICTURES)]
    for number in range(_PICTURES):
        pixels = random.integers(0, 256, (4, 4, 3), np.uint8).repeat(_SIDE // 4, 0).repeat(_SIDE // 4, 1)
        (folder / "images" / f"{number}.jpg").write_bytes(simplejpeg.encode_jpeg(pixels))
    shares = 1 / np.arange(1, _CLASSES + 1)  # a few classes have most objects
    classes = random.choice(_CLASSES, (_PICTURES, _BOXES), p=shares / shares.sum())
    boxes = random.uniform(8, _SIDE / 2, (_PICTURES, _BOXES, 4))
    annotations: list[dict[str, Any]] = [
        {
            "image_id": number,
            "category_id": int(label),
            "bbox": box.tolist(),
            "area": box[2] * box[3],
            "iscrowd": 0,
        }
        for number in range(_PICTURES)
        for label, box in zip(classes[number, :_OBJECTS], boxes[number], strict=False)
    ]
    categories = [{"id": label, "name": f"class {label}"} for label in range(_CLASSES)]
    numbered = [each | {"id": place} for place, each in enumerate(annotations, 1)]
    labels = {"info": {}, "images": images, "annotations": numbered, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(labels))

    near = slice(_OBJECTS * _NEAR_EACH)
    boxes[:, near], classes[:, near] = (
        np.tile(boxes[:, :_OBJECTS], (_NEAR_EACH, 1)),
        np.tile(classes[:, :_OBJECTS], _NEAR_EACH),
    )
    scores = random.uniform(0.001, 0.2, classes.shape)
    scores[:, :_OBJECTS] = random.uniform(0.05, 1, (_PICTURES, _OBJECTS))
    for side in ("reference", "port"):
        boxes += random.normal(0, 0.04, boxes.shape) * np.tile(boxes[..., 2:], 2)
        results = (
            json.dumps({"image_id": number, "category_id": label, "bbox": box, "score": score})
            for number in range(_PICTURES)
            for label, box, score in zip(
                classes[number].tolist(),
                boxes[number].round(3).tolist(),
                scores[number].round(5).tolist(),
                strict=True,
            )
        )
        (folder / f"{side}.json").write_text(f"[{','.join(results)}]")
