"""Small datasets of boxes, in COCO's, YOLO's and VOC's forms. Every picture is 64 x 48."""

import json
from pathlib import Path

from tests.support.images import save_picture

ROW = "1 0.5 0.5 0.25 0.5\n"


def write_files(files):
    """Write each text, or a picture where it is None."""
    for seed, (name, text) in enumerate(files.items()):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            save_picture(Path(name), seed=seed)
        else:
            Path(name).write_text(text)


def coco_json():
    """Labels for a.jpg, with a dog and a crowd of cats, b.jpg, with a cat, and c.jpg, with nothing."""
    ids = {"b": 7, "a": 0, "c": 9}
    return {
        "images": [
            {"id": n, "file_name": f"{name}.jpg", "height": 48, "width": 64} for name, n in ids.items()
        ],
        "annotations": [
            {"image_id": 0, "category_id": 18, "bbox": [8, 4, 16, 20.5], "area": 99.5, "iscrowd": 0},
            {"image_id": 7, "category_id": 3, "bbox": [30, 10, 20, 30], "segmentation": [[1, 2, 3, 4, 5, 6]]},
            {"image_id": 0, "category_id": 3, "bbox": [40, 30, 10, 0], "area": 0, "iscrowd": 1},
        ],
        "categories": [{"id": 18, "name": "dog"}, {"id": 3, "name": "cat"}, {"id": 90, "name": "yak"}],
    }


def write_coco(stored=None):
    """Write the folder `pics` and boxes.json."""
    pictures = {f"pics/{name}.jpg": None for name in "abc"}
    write_files(pictures | {"boxes.json": json.dumps(stored or coco_json())})


def voc_object(name, corners=(1, 1, 64, 48), more=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object>{more}<name>{name}</name><bndbox>{box}</bndbox></object>"


def voc_xml(*objects, width=64, height=48):
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation><filename>stale.jpg</filename>{size}{''.join(objects)}</annotation>"
