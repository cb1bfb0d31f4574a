"""The types and protocols that engines and the store share, so that neither imports the other. No I/O.

A *slot* is one of an engine's places for a sequence. A *slot file* is a slot as the engine saves it. A *compat group*
is a set of engines that share a folder and compute the same state, so that each can restore the others' files.
"""
