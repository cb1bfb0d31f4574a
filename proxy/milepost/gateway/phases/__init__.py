"""The six phases of a request: read, identify, choose, prepare, relay and learn."""
