"""The folder that `milepost run` puts on the PYTHONPATH of mlx-lm's own Python.

That Python need not have Milepost, so nothing here imports it.
"""
