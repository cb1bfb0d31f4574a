"""What simulated engines remember between requests. No I/O and no clock."""
