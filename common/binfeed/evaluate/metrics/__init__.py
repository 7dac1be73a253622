"""What a model's outputs mean and are judged by, a module for each task."""

TASKS = {
    "classification": "binfeed.evaluate.metrics.classification",
    "embedding": "binfeed.evaluate.metrics.embedding",
    "segmentation": "binfeed.evaluate.metrics.segmentation",
    "tensor": "binfeed.evaluate.metrics.tensor",
}
"""Each task's module, which has a TASK. They are named and not imported, so that --help stays instant."""
