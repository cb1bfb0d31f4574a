"""What Milepost does to a backend beyond choosing it. Pure: no I/O, and the clock is an argument."""
