"""The checkpoint store: what to save, restore and drop. Pure: no I/O, and the clock is an argument.

A *vault* is a folder as seen by engines with the same weights and KV settings; any of them can restore its files.
The *catalogue* lists the files. A backend's *stance* is what the store knows of it and may do there.
For each request, `pricing` turns a mirror's offers into *sketches*, and `planning` turns the one that won into a
*plan*: steps, as data, that the gateway carries out before it sends the request. *Progress* is what came of them.
"""
