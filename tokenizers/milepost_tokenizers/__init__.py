"""Chat templates and tokenizers, for working out what an engine will prefill without running a model.

A *template* turns messages into text, and its *layout* is how it marks where they start. A *tokenizer* turns text into
an engine's own token ids, from a file (`hf`) or through the engine's routes (`engine`). A *counter* only estimates how
many there are. A *vocabulary* says where text can be cut without changing its tokens.

Import the modules by name: each brings in only the library that it needs.
"""
