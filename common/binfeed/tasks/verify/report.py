from binfeed.tasks.verify_dataset import Report

__all__ = ["Report"]
