"""The task for detectors: from their outputs to boxes, and from boxes to mAP and a verdict."""
