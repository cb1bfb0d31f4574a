"""Which kind of route a path is, and the routes that do not go through the six phases."""
