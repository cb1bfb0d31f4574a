"""Say what Milepost gained, why each request missed the cache, and what would help.

The package is pure, and works from hashes alone.

- `history` keeps each session's last turn, the latest requests and the running sums.
- `causes` compares a turn with the last, to find a miss's *cause* and the client's *pattern* behind
  it. A cause or pattern that recurs is a *finding*.
- `advice` puts both in an operator's words.
- `gain` estimates the prefill that Milepost spared, beyond what a *direct* connection would reuse.
- `recorded` is the format of the trace that `serve --record` writes.
"""
