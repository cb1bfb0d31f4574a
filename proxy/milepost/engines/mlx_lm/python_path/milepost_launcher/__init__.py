"""The launcher of `mlx_lm.server`: the stock server, with a key and with slots that can be saved.

mlx-lm has no slots. It keeps *entries*, each the state after some tokens, and evicts them as it
likes. A *slot* here is only a name, which Milepost gives a request, for the entry that this leaves.
So the engine batches and evicts as it always does, and holds nothing more in memory.

    protocol   the names that Milepost and the launcher agree on
    routes     the key, and the routes that Milepost calls
    slots      which entry each slot stands for
    identity   which weights an entry or a file belongs to
    files      a slot as a file
    hooks      the subclasses that take the place of the server's own classes
    trial      the test that this version of mlx-lm fits

The classes in `hooks` are no public API of mlx-lm's. If the trial fails, the launcher starts again
without them, and runs the server *plain*: with the key alone.
"""
