"""Python runs this at its start. It makes `milepost serve` and `milepost run` steady, and no other program."""

import runpy
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

if any(Path(word).name == "milepost" and verb in ("serve", "run") for word, verb in pairwise(sys.orig_argv)):
    with suppress(ImportError):  # an earlier release
        runpy.run_path(str(Path(__file__).parents[1] / "__init__.py"))["make_steady"]()
