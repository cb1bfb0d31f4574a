"""The checkpoint store: save the conversations in an engine's slots, and restore them later.

A conversation is saved when it is about to lose its slot, or while the engine is idle. It is
restored when it returns, and the client's own request then goes to that slot.

Terms:

    slot file     One saved conversation: its KV cache, with its chain of checkpoints. It is kept
                  *whole*, as the engine wrote it, or *in pieces*, which files can share.
    draft         The description of a file that a save would write. Its size is an upper bound.
    tombstone     A dropped file, which takes up room until it is unlinked, blanked or overwritten.
                  To *blank* a file is to save an empty slot over it, since engines cannot delete.
    catalogue     The list of all files and tombstones.
    compat group  The engines that can restore each other's files. Its *marker* is a tiny file,
                  which an engine restores to show that it shares the group's folder.
    prospect      A group that a new engine may prove to belong to, once it has been probed.
    plan          The steps to take on one backend, as data. Its *progress* says what they did.

The way of one request through the store:

1. `pricing` adds saves and restores to the candidates of each backend's mirror.
2. `planner` turns the winner into a plan, within the `budget` and the other `limits`.
3. `store` reserves the plan's names and bytes in the `catalogue`.
4. `io.executor` takes the steps, and `thinning` chooses the checkpoints that a file keeps.
5. `store` records the progress.

`jobs` plans the work that no request waits for. `recognition` and `groups` sort engines into
compat groups. Decisions read one backend through a `view`.

The modules in this folder are pure: they have no I/O and no clock. `io` handles the files, in RAM
and on disk, and `upkeep` runs the store on a live fleet.
"""
