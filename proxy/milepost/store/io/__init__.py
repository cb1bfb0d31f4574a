"""The store's files, in RAM and on disk.

`executor` takes a plan's steps, but for those on `busy_slots`, and leaves the files to one of the
`keepers`. `tiers.TieredFolder` is the way into the tiers, and `idle` trims folders that nobody
runs.

The engine saves and restores whole files in a folder in RAM. On disk a file is *pieces*, each a
block of rows or a state, and a *manifest* that lists them. `contents` says what a file consists of
and where each part is; `ram` and `disk` keep the two tiers; `writer` and `builds` move files
between them; `copying`, `pieces` and `manifests` do the blocking work, in threads.

Where the engine saves on disk, its whole files are temporary ones there, and `shared_folder` lets
several processes keep pieces beside them. `folder_tiers` ties that to the catalogue.

All bookkeeping happens on the event loop. A thread gets values that nobody changes, and files that
are pinned open.
"""
