"""vLLM: what it reports and takes, and how `milepost run` starts it."""
