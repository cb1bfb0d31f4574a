"""The port, its connections, and the reading and writing of HTTP messages."""
