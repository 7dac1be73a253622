"""A folder of images, listed and labelled as the commands do it."""

from dataclasses import replace

from binfeed.data.labels.dataset import refuse_faults
from binfeed.data.labels.listed import label_files
from binfeed.data.labels.listing import BY_FOLDERS
from binfeed.data.labels.tree import walk_images


def list_images(root, labelling=BY_FOLDERS):
    dataset = label_files(walk_images(root), replace(labelling, needs_every_file=True))
    refuse_faults(labelling.labels or root, dataset.faults)
    return dataset
