"""Chat templates and tokenizers, for working out what an engine will read without running one.

A *template* turns messages into text. A *tokenizer* turns text into an engine's own token ids, and a *counter*
only estimates how many there are. A *vocabulary* knows where text can be cut without changing its tokens.

Import the modules by name: each brings in only the library that it needs.
"""
