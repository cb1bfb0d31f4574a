"""Ollama, which loads models on demand. A model's cache goes when the model is unloaded.

A *runner* is the process in which Ollama runs one model. From 0.30 that is a llama-server. Under
`milepost run` each such model is then a backend of its own (`model`), like those of llama.cpp's
router: its requests go through Ollama, and the store works the runner's slots directly.
"""

from milepost.engines.ollama.engine import Ollama

__all__ = ["Ollama"]
