"""What a model's outputs mean and are judged by, a module for each task."""

from binfeed.core.decoding import DETECTION

CLASSIFICATION = "classification"

TASKS = {
    CLASSIFICATION: "binfeed.verdict.tasks.classification",
    DETECTION: "binfeed.verdict.tasks.detection.task",
    "embedding": "binfeed.verdict.tasks.embedding",
    "segmentation": "binfeed.verdict.tasks.segmentation.task",
    "image": "binfeed.verdict.tasks.image",
    "tensor": "binfeed.verdict.tasks.tensor",
}
"""Each task's module, which has a TASK. They are named and not imported, so that --help stays instant."""
