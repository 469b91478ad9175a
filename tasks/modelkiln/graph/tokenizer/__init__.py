"""Rebuilds Hugging Face tokenizers as ONNX graphs.

onnxruntime-extensions only splits the text into bytes. Its tokenizer operators split words by other rules
than transformers, pad wrongly and crash on some prompts, so the rest is standard operators.
"""

from modelkiln.graph.tokenizer.build import build_tokenizer

__all__ = ["build_tokenizer"]
