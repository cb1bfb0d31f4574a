"""Say what Milepost gained, why each request missed, and what would help. Pure, and made from hashes alone.

`history` keeps each session's last turn and the running sums. `causes` compares a turn with the last to find a miss's
*cause*, and the client's *pattern* behind it. `advice` puts both in an operator's words. A *finding* recurs. `gain`
estimates the prefill that Milepost spared, beyond what a *direct* connection would have reused.
"""
