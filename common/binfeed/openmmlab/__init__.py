"""OpenMMLab configs, and how an mmpretrain config's images are listed and turned into tensors."""
