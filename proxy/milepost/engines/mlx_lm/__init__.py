"""mlx-lm's server: how its cache behaves, and how `milepost run` starts it and saves that cache.

`engine` speaks to the server, and `mirror` follows its cache. The stock server has no key and saves
nothing, so `launch` has it started through the launcher in `python_path`, which adds both. `driver`
calls that launcher, and `slotted` follows the slots that it offers.
"""
