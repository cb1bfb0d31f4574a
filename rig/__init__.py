"""What tests and benchmarks share: real servers as child processes, test models, simulated engines and workloads."""
