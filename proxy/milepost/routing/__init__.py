"""Which backend serves a request: filter, price, pick. Pure: no I/O, and the clock is an argument."""
