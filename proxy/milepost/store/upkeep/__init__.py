"""The store's work on a live fleet: plans, probes, saves in pauses, and the catalogue's file.

The rest of `store` lies below the fleet and the ledger. This package acts on both, so it lies above
them.
"""
