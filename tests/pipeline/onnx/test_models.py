"""Real models, from export.py: the stages give the whole model's outputs, at any input size."""

import os
from pathlib import Path

import numpy as np
import pytest
from rallier import pipeline
from stages import assert_chain_matches, split

MODELS = Path(os.environ.get("MODELS", "target/tools/onnx-models"))
random = np.random.default_rng(0)


def sentences(batch, length):
    ids = random.integers(1000, 30000, (batch, length))
    mask = np.ones_like(ids)
    mask[0, length // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@pytest.mark.parametrize("stages", [1, 2, 3, 61])
def test_minilm(tmp_path, stages):
    model = MODELS / "minilm/model.onnx"
    plan = split(model, tmp_path, stages)
    assert_chain_matches(model, tmp_path, plan, sentences(1, 1), sentences(3, 20))
    # Only the positions, of which there are at most 512, have a length with no name.
    assert {e["value"] for e in plan["edges"] if None in e["shape"]} <= {
        "/embeddings/Slice_output_0"
    }
    compute = [stage["compute"] for stage in plan["stages"]]
    if stages in (2, 3):
        assert max(compute) < 1.02 * np.mean(compute)
    assert plan["costs"]["guessed_nodes"] == 0


def test_minilm_by_labels(tmp_path):
    model = MODELS / "minilm/model.onnx"
    labels = ["--label=/encoder/layer.2/=1", "--label=/encoder/layer.4/=2"]
    plan = split(model, tmp_path, 3, *labels, "--dim=sequence_length=10")
    assert_chain_matches(model, tmp_path, plan, sentences(2, 9))
    edges = [(e["from"], e["to"], e["gradient"], e["bytes"]) for e in plan["edges"]]
    hidden, mask = 10 * 384 * 4, 10 * 4
    expected = [
        (0, 1, False, mask),
        (0, 1, True, hidden),
        (0, 2, False, mask),
        (1, 2, True, hidden),
    ]
    assert edges == expected


@pytest.mark.parametrize("stages, balance", [(2, "parameters"), (4, "compute")])
def test_gpt2_shares_its_embedding(tmp_path, stages, balance):
    model = MODELS / "gpt2/model.onnx"
    plan = split(model, tmp_path, stages, "--balance", balance)
    feeds = [{"input_ids": random.integers(0, 50257, shape)} for shape in [(1, 5), (2, 12)]]
    assert_chain_matches(model, tmp_path, plan, *feeds, tolerance=1e-3)
    tied = [(p["owner"], p["borrowers"], p["bytes"]) for p in plan["shared"] if p["gradient"]]
    assert tied == [(0, [stages - 1], 50257 * 768 * 4)]
    weights = [stage["parameter_bytes"] for stage in plan["stages"]]
    loads = weights if balance == "parameters" else [stage["compute"] for stage in plan["stages"]]
    # The last product of four stages' worth is more than a quarter of the work by itself.
    assert max(loads) < (1.02 if stages == 2 else 1.25) * np.mean(loads)


def test_speech_is_cut_by_what_a_run_shows(tmp_path):
    model = MODELS / "piper/model.onnx"
    # With no noise, the speech is the same every time.
    phonemes = {"input": random.integers(1, 60, (1, 40)), "input_lengths": np.array([40])}
    example = phonemes | {"scales": np.float32([0, 1, 0])}
    guessed = split(model, tmp_path, 2)
    assert guessed["costs"]["guessed_nodes"] > 100
    assert "a guess" in (tmp_path / "plan.svg").read_text()

    plan = pipeline.split(model, 2, tmp_path, example=example)
    assert_chain_matches(model, tmp_path, plan, example, tolerance=1e-3)
    assert "Costs are measured" in (tmp_path / "plan.svg").read_text()
    # The decoder does most of the work, though its length cannot be told from the file.
    first_of_decoder = "/dec/conv_pre/Conv"
    assert first_of_decoder in guessed["stages"][1]["nodes"]
    assert first_of_decoder in plan["stages"][0]["nodes"]


def test_resnet(tmp_path):
    model = MODELS / "resnet/model.onnx"
    plan = split(model, tmp_path, 5, "--dim=height=224", "--dim=width=224")
    shapes = [(1, 3, 224, 224), (2, 3, 65, 97)]
    feeds = [{"pixels": random.standard_normal(shape, np.float32)} for shape in shapes]
    assert_chain_matches(model, tmp_path, plan, *feeds)
    # ResNet-50 is known to make 4.1 billion multiplications at this size.
    assert 8.2e9 < sum(stage["compute"] for stage in plan["stages"]) < 9.5e9
