"""SGLang: what it reports and takes, and how `milepost run` starts it."""

from milepost.engines.sglang.engine import Sglang

__all__ = ["Sglang"]
