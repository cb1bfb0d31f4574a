"""llama.cpp's `llama-server`: detecting it, predicting its cache, and working its slots and files.

Each request runs in a *slot*. On a model that cannot rewind, a slot also holds a list of
*checkpoints*, which the engine takes as it prefills. The *prompt cache* (`--cache-ram`) keeps
copies of slots in RAM, but the engine consults it only when a request would keep less than half of
its slot. A *scrub* is a task of one token that Milepost sends to a slot: it moves what the slot
held into the prompt cache, and makes the next request there consult it.

The server:

    engine, routes               what it is, and what clients may ask of it
    request_fields, activity     its own fields in a request, and its reports of what it is doing
    router                       what router mode lists of its models
    flags, config_ini            its flags, and the files that set them too
    options, launch              the flags as a backend's settings, and under `milepost run`

Its cache, in `cache`:

    rules, checkpoints, prompt_cache   the engine's behaviour, as functions over values
    forecast, mirror, read_back        what a request would reuse and destroy, and what it did
    guesses, estimator                 which set of rules the server follows
    older_builds, unsteered            the mirrors of an older build, and of a direct connection

Its slots and their files:

    driver                       its slot routes
    isolation                    the test of whether tenants can share it
    priming, cuts                getting a checkpoint where the engine would take none
    probe, model_files           what its files can do, and which weights they belong to
    files                        thinning a file, taking it apart, and building another
"""

from milepost.engines.llamacpp.engine import LlamaCpp

__all__ = ["LlamaCpp"]
