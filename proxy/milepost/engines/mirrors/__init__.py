"""The kinds of mirror that several engines use, and what they learn from an engine's counts."""
