"""Writes pycocotools' mAP to a file: LABELS.json RESULTS.json FILE."""

import sys
from pathlib import Path

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

if __name__ == "__main__":
    labels = COCO(sys.argv[1])
    evaluation = COCOeval(labels, labels.loadRes(sys.argv[2]), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    Path(sys.argv[3]).write_text(str(evaluation.stats[0]))
