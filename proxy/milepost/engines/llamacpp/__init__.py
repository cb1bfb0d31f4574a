"""llama.cpp's `llama-server`: detecting it, predicting its cache, and working its slots and slot files.

Each request runs in a *slot*. On a model that cannot rewind, a slot also holds a list of *checkpoints*, which the
engine takes as it prefills. The *prompt cache* (`--cache-ram`) keeps copies of slots in RAM, but the engine consults it
only when a request would keep less than half of its slot. A *scrub* is a task of one token that Milepost sends to a
slot: it moves what the slot held into the prompt cache, and makes the next request there consult it.

    rules, prompt_cache    the engine's behaviour, as functions over values
    forecast, mirror       what each way of placing a request would reuse and destroy, under one set of rules
    estimator              which set of rules the server follows
    isolation, priming     keeping tenants to their own slots, and getting a checkpoint after the tools
    driver, probe          its slot routes, and the test of what its files can do
    router                 what router mode lists of its models, and their flags
    slot_file              reading and thinning the checkpoint list in a file
"""

from milepost.engines.llamacpp.engine import LlamaCpp

__all__ = ["LlamaCpp"]
