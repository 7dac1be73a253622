"""The image datasets that mmpretrain's configs describe."""
