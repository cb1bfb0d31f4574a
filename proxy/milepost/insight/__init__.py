"""Why each request missed, and what would help. Pure, and made from hashes alone."""
