"""The steps from a sample to its tensor: recipes as data, their reference code, and OpenMMLab's configs."""
