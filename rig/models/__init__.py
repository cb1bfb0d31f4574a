"""Writers of the GGUF files that tests and benchmarks load into a real llama-server.

Each module writes one sort of file to a path that it is given. `rig.make_models` decides
where the files are kept, and makes each on its first use.
"""
