"""Why a request missed the cache, and what would fix it. Works from hashes and labels, never from text."""
