"""OpenMMLab's own models and loaders, as its test tools build them."""

import copy
from importlib import import_module

import torch
from mmengine import DefaultScope
from mmengine.dataset import pseudo_collate
from mmengine.logging import MessageHub
from mmengine.runner import save_checkpoint


def seeded_model(config, library):
    """In evaluation mode, with weights and running statistics that all differ from their defaults."""
    import_module(f"{library}.models")
    settings = copy.deepcopy(config.model)
    settings.setdefault("data_preprocessor", config.get("data_preprocessor"))
    torch.manual_seed(1)
    with DefaultScope.overwrite_default_scope(library):
        model = import_module(f"{library}.registry").MODELS.build(settings)
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.1)
        elif name.endswith("running_var"):
            tensor.uniform_(1, 2)
    return model.eval()


def save_as_a_runner_does(model, path):
    hub = MessageHub("training")
    hub.update_scalar("train/loss", 0.5)
    hub.update_info("epoch", 3)
    meta = {"epoch": 3, "dataset_meta": {"classes": ("a", "b")}}
    save_checkpoint(
        {"meta": meta, "state_dict": model.state_dict(), "message_hub": hub.state_dict()}, str(path)
    )
    return path


def loader_batches(settings, library):
    """A dataset's samples, each as a batch of one."""
    import_module(f"{library}.datasets")
    with DefaultScope.overwrite_default_scope(library):
        dataset = import_module(f"{library}.registry").DATASETS.build(settings)
    return [pseudo_collate([dataset[index]]) for index in range(len(dataset))]
