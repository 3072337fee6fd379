"""Fetches and exports models into the folder given, once: those named, or those of the tests."""

import shutil
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download


def minilm(path):
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def piper(path):
    """Speech from phonemes. How long it is depends on the data, and so does most of the work."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copy(hf_hub_download("rhasspy/piper-voices", voice), path)


def kokoro(path):
    shutil.copy(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), path)


def decoder(path):
    """One step of DistilGPT2, which takes and gives each layer's keys and values."""
    import torch
    from transformers import DynamicCache, GPT2LMHeadModel

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")

        def forward(self, ids, past):
            cache = DynamicCache()
            for layer in range(6):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(ids, past_key_values=cache, logits_to_keep=1).logits
            return logits, *(part for each in cache.layers for part in (each.keys, each.values))

    torch.onnx.export(
        Step().eval(),
        (torch.randint(0, 50000, (2, 3)), [torch.randn(2, 12, 5, 64) for _ in range(12)]),
        path,
        input_names=["input_ids", *(f"past{n}" for n in range(12))],
        output_names=["logits", *(f"present{n}" for n in range(12))],
        dynamic_shapes=({0: "batch", 1: "sequence"}, [{0: "batch", 2: "past"}] * 12),
        dynamo=True,
        verbose=False,
    )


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
    exports = {each.__name__: each for each in (minilm, piper, kokoro, decoder, gpt2, resnet)}
    for name in sys.argv[2:] or ["minilm", "piper", "gpt2", "resnet"]:
        folder = models / name
        if not folder.exists():
            # An interrupted export must not pass for a finished one.
            partial = Path(tempfile.mkdtemp(dir=models))
            exports[name](str(partial / "model.onnx"))
            partial.rename(folder)
