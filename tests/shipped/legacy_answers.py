"""Runs on mmaction2 0.24.1, and answers each line of JSON on standard input with one on standard output."""

import json
import sys
import warnings

import xxhash


def tensors(config, ann_file, data_root):
    from mmaction.datasets import build_dataset
    from mmcv import Config

    settings = {**Config.fromfile(config).data.test, "ann_file": ann_file, "data_prefix": data_root}
    dataset = build_dataset(settings, {"test_mode": True})
    answers = []
    for index in range(len(dataset)):
        tensor = dataset[index]["imgs"].contiguous().numpy()
        answers.append((tensor.shape, tensor.dtype.name, xxhash.xxh3_64_hexdigest(tensor.data)))
    return answers


def infos(settings):
    from mmaction.datasets import build_dataset

    dataset = build_dataset({**settings, "pipeline": []}, {"test_mode": True})
    found = [dataset[index] for index in range(len(dataset))]
    if settings.get("multi_class"):
        return [{**info, "label": info["label"].nonzero().ravel().tolist()} for info in found]
    return found


def indices(step, frame_counts):
    from mmaction.datasets.pipelines import Compose

    sample = Compose([step])
    return [
        sample({"total_frames": count, "start_index": 1})["frame_inds"].tolist() for count in frame_counts
    ]


def versions():
    return [__import__(name).__version__ for name in ("mmaction", "mmcv", "numpy", "cv2")]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            reply = globals()[name](*arguments)
        except Exception as error:
            reply = {"error": repr(error)}
        print(json.dumps(reply), file=replies, flush=True)
