"""OpenMMLab's configs and pipelines, which describe both a dataset's tensors and a model's input."""
