"""Embeds sentences with MiniLM, split into one stage for each rank.

    pip install huggingface_hub onnxruntime tokenizers
    rallier run -n 3 -- python split_minilm.py

Batches stream through the stages, and the last rank compares its result with the whole model's.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import rallier
from huggingface_hub import hf_hub_download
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


def run(session: onnxruntime.InferenceSession, values: Values) -> Values:
    results = session.run(None, {each.name: values[each.name] for each in session.get_inputs()})
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def send(gang: rallier.Gang, edge: Values, value: Any) -> list[Any]:
    """The shape changes from batch to batch, so it goes first."""
    header = json.dumps([value.shape, value.dtype.str]).encode()
    return [gang.send(part, edge["to"], edge["tag"], async_op=True) for part in (header, value)]


def receive(gang: rallier.Gang, edge: Values) -> Any:
    header = bytearray(b" " * 256)
    gang.recv(header, edge["from"], edge["tag"])
    value = np.empty(*json.loads(header))
    gang.recv(value, edge["from"], edge["tag"])
    return value


def main() -> None:
    model = hf_hub_download(MODEL, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    with rallier.Gang.from_env() as gang, tempfile.TemporaryDirectory() as folder:
        # Every rank derives the same plan, so the hosts need no shared folder.
        split = ["split", model, "--stages", str(gang.size), "--out", f"{folder}/stages"]
        subprocess.run(
            [sys.executable, "-m", "rallier", *split], check=True, stdout=subprocess.DEVNULL
        )
        edges = json.loads(Path(folder, "stages/plan.json").read_text())["edges"]
        stage = onnxruntime.InferenceSession(f"{folder}/stages/stage{gang.rank}.onnx")

        sending = []
        for sentences in BATCHES:
            values = tokenize(tokenizer, sentences)
            values |= {e["value"]: receive(gang, e) for e in edges if e["to"] == gang.rank}
            values |= run(stage, values)
            for edge in edges:
                if edge["from"] == gang.rank:
                    sending += send(gang, edge, values[edge["value"]])
            if gang.rank == gang.size - 1:
                report(sentences, values, run(onnxruntime.InferenceSession(model), values))
        for pending in sending:
            pending.wait()


def report(sentences: list[str], values: Values, whole: Values) -> None:
    states = values["last_hidden_state"]
    np.testing.assert_allclose(states, whole["last_hidden_state"], atol=1e-4)
    one, other = (states * values["attention_mask"][..., None]).sum(1)
    similarity = one @ other / np.linalg.norm(one) / np.linalg.norm(other)
    print(f"similarity {similarity:5.2f}, as in the whole model: {sentences}")


if __name__ == "__main__":
    main()
