"""A request's way over aiohttp: read, identify, choose, prepare, relay, learn."""
