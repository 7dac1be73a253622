"""A package, so that it wins over the `tests` that one of OpenMMLab's dependencies installs."""
