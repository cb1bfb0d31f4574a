"""mlx-lm's server: how its cache behaves, and how `milepost run` starts it."""
