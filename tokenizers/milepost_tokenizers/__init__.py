"""Chat templates and tokenizers, to work out what an engine will prefill without running a model.

- A *template* turns messages into text (`template`). Its *layout* is how it marks where they start.
- A *tokenizer* turns text into an engine's own token ids, from a file (`hf`) or through the
  engine's routes (`engine`).
- A *counter* only estimates how many tokens a text has (`counters`).
- A *vocabulary* says where text can be cut without changing its tokens.

Import the modules by name, so that each brings in only the library that it needs.
"""
