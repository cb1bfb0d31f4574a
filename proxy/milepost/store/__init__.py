"""The checkpoint store: which slots to save, and which files to restore, thin and drop.

One slot file holds a session's KV cache once, with its whole chain of checkpoints. A session is saved when it is about
to lose its slot, and restored when it returns; the client's own request then goes to that slot.

For each request, `pricing` adds saves and restores to a mirror's candidates, and `planner` turns the one that won into
a *plan*: steps, as data. `executor` carries them out and fills in their *progress*, from which `store` updates the
*catalogue* of files. `thinning` decides which checkpoints a file keeps. All but `executor` and `folder` are pure.
"""
