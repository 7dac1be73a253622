"""Semantic segmentation: from class scores or numbers to mIoU, and to what tells two runs apart."""
