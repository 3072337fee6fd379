"""Splits an ONNX model into stages, and runs them under onnxruntime, one on each rank.

It needs onnxruntime: ``pip install 'rallier[pipeline]'``.
"""

from ._measure import Measurements, measure
from ._runner import Runner, Stream
from ._split import Plan, split

__all__ = ["Measurements", "Plan", "Runner", "Stream", "measure", "split"]
