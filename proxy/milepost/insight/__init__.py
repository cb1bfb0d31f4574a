"""Say what Milepost spared, why each request missed the cache, and what would help.

The package is pure, and works from hashes alone.

- `history` keeps the latest requests and the running sums. `turns` has each session's last turn,
  and `conversations` what a person knows a conversation by.
- `causes` compares a turn with the last, to find a miss's *cause* and the client's *pattern* behind
  it. A cause or pattern that recurs is a *finding*.
- `advice` puts both in an operator's words.
- `gain` estimates the prefill that Milepost spared, beyond what a *direct* connection would reuse.
  `timings` turns its tokens into seconds, and `queueing` adds other clients' waits behind them.
- `recorded` is the format of the trace that `serve --record` writes.
"""
