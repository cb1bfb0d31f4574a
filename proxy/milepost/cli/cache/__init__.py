"""`milepost cache` lists the saved conversations, and deletes them.

A *home* is one catalogue, with the folders that its files lie in: a model's folder of `milepost
run`, or a catalogue in the state folder of `milepost serve`. `homes` finds them, and reads their
conversations. A Milepost that runs has its catalogue locked, and is asked to delete (`live`).
Otherwise the command takes that lock, and does the same itself (`idle`).
"""

from milepost.cli.cache.command import run

__all__ = ["run"]
