"""The script that validate replaces: timm's loader, then PyTorch and ONNX Runtime on each batch."""

import sys

import onnxruntime
import timm
import torch
from timm.data import ImageDataset, create_transform, resolve_model_data_config

photos, name, port, workers = *sys.argv[1:4], int(sys.argv[4])
model = timm.create_model(name, pretrained=True).eval()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = workers
session = onnxruntime.InferenceSession(port, options, ["CPUExecutionProvider"])
dataset = ImageDataset(photos, transform=create_transform(**resolve_model_data_config(model)))
changed = 0
with torch.inference_mode():
    for batch, _ in torch.utils.data.DataLoader(dataset, batch_size=16, num_workers=workers):
        [scores] = session.run(None, {session.get_inputs()[0].name: batch.numpy()})
        changed += int((model(batch).argmax(1).numpy() != scores.argmax(1)).sum())
sys.stdout.write(f"{changed} predictions change\n")
