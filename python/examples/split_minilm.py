"""Embeds sentences with MiniLM, split into one stage for each rank.

    pip install huggingface_hub onnxruntime tokenizers
    rallier run -n 3 -- python split_minilm.py

Batches stream through the stages, and the last rank compares its result with the whole model's.
"""

import tempfile
from typing import Any

import numpy as np
import onnxruntime
import rallier
from huggingface_hub import hf_hub_download
from rallier import pipeline
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
BATCHES = [
    ["The cat sleeps on the sofa.", "A kitten is napping on the couch."],
    ["The cat sleeps on the sofa.", "Interest rates rose again in March."],
]
Values = dict[str, Any]


def tokenize(tokenizer: Tokenizer, sentences: list[str]) -> Values:
    encoded = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(e, field) for e in encoded]) for name, field in fields.items()}


def main() -> None:
    model = hf_hub_download(MODEL, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    batches = [tokenize(tokenizer, sentences) for sentences in BATCHES]
    with rallier.Gang.from_env() as gang, tempfile.TemporaryDirectory() as folder:
        # From the same measurements, every rank makes the same split, so no folder is shared.
        measured = pipeline.measure(model, batches[0]) if gang.rank == 0 else None
        pipeline.split(model, gang.size, folder, measurements=gang.broadcast_objects(measured))
        for number, outputs in enumerate(pipeline.Runner(folder, gang).stream(batches)):
            (whole,) = onnxruntime.InferenceSession(model).run(None, batches[number])
            report(BATCHES[number], batches[number] | outputs, whole)


def report(sentences: list[str], values: Values, whole: Any) -> None:
    states = values["last_hidden_state"]
    np.testing.assert_allclose(states, whole, atol=1e-4)
    one, other = (states * values["attention_mask"][..., None]).sum(1)
    similarity = one @ other / np.linalg.norm(one) / np.linalg.norm(other)
    print(f"similarity {similarity:5.2f}, as in the whole model: {sentences}")


if __name__ == "__main__":
    main()
