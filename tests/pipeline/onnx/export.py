"""Fetches and exports the models that the tests split, into the folder given, once."""

import shutil
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download


def minilm(path):
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def logits_of(model, **fixed):
    import torch

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x, **fixed).logits

    return Logits().eval()


def gpt2(path):
    """PyTorch's current exporter: a new opset, value_info, and external data."""
    import torch
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    torch.onnx.export(
        logits_of(model, use_cache=False),
        (torch.randint(0, 50000, (2, 16)),),
        path,
        input_names=["input_ids"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch", 1: "sequence"},),
        dynamo=True,
        verbose=False,
    )


def resnet(path):
    """PyTorch's old exporter: an old opset, no value_info, and initializers listed as inputs."""
    import torch
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    torch.onnx.export(
        logits_of(model),
        (torch.randn(1, 3, 224, 224),),
        path,
        input_names=["pixels"],
        output_names=["logits"],
        dynamic_axes={"pixels": {0: "batch", 2: "height", 3: "width"}},
        opset_version=9,
        keep_initializers_as_inputs=True,
        dynamo=False,
    )


if __name__ == "__main__":
    models = Path(sys.argv[1])
    models.mkdir(parents=True, exist_ok=True)
    for export in (minilm, resnet, gpt2):
        folder = models / export.__name__
        if not folder.exists():
            # An interrupted export must not pass for a finished one.
            partial = Path(tempfile.mkdtemp(dir=models))
            export(str(partial / "model.onnx"))
            partial.rename(folder)
