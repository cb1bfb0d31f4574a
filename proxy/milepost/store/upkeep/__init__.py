"""The store's work on a live fleet: running plans, probing backends, saving in pauses, and storing the catalogue.

The rest of `store` lies below the fleet and the ledger. This package acts on both, so it lies above them.
"""
