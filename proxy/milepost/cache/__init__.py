"""What a backend holds and what it can resume from. Pure: no I/O, and the clock is an argument."""
