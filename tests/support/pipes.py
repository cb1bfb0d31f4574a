"""Pipes, as a shell's `<(…)` makes them."""

import os


def pipe_with(contents):
    """Return the path of a pipe that holds some text or bytes."""
    reader, writer = os.pipe()
    os.write(writer, contents.encode() if isinstance(contents, str) else contents)
    os.close(writer)
    return f"/dev/fd/{reader}"
