"""Simulated inference servers, for `milepost simulate` and `milepost demo`.

Each engine's cache is simulated once, with no I/O and no clock: llama.cpp's in `slot_cache`, and
vLLM's in `block_pool`. Two modules add time to them. `engines` runs them in virtual time, where
`replay` sends them a `trace` through Milepost's `router` or one of the `baselines`. `server` puts
llama.cpp's behind HTTP, with a toy `model`, for the demo's `workload`.

Only `router` uses Milepost's mirrors. If an engine shared a rule with the mirror that predicts it,
their agreement would prove nothing.
"""
