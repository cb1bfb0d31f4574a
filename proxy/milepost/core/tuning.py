"""Every tuned term of a decision, with the growth in tokens prefilled when it is taken out.

*Fleet* is `python -m benchmarks.fleet milepost --seeds 1 2 3`, whose mean moves by a tenth from run to run. *Traces* is
`milepost simulate` on the first half of the Claude Code recordings with `--backends 4 --routers hints`, which any small
change moves by 6%. A term stays only if taking it out costs more than that in one of them.

These mechanisms have no constant, and stay for the same reason: the price of displaced sessions (fleet +29%), scrubs
(fleet +27%), keeping requests in order (fleet +29%), and the rising bar for saves under the write limit (traces with
the store, +7%).
"""

# What a second of waiting for a session's own backend counts for. Waiting delays one request, whereas a second prefill
# elsewhere stalls all and pushes others out. At 1: traces +18%.
AFFINITY_QUEUE_WEIGHT = 0.05

# The most by which a fuller backend multiplies a new session's price. At 1: traces +12%. With no such price: +21%.
MOST_CROWDING = 2.0

# A session gets a slot of its own if that costs others at most this share of what sharing one would, and a new session
# is taken to return this often. With both at 1: fleet +11%. With no such credit: +12%.
OWN_SLOT_LOSS = 0.25
NEW_SESSION_RETURNS = 0.9

# What a scrub costs in tokens' worth of time, and so the least loss that is worth one.
SCRUB_TOKENS = 64

# A session's chance of returning halves after this many of its usual gaps, counted in requests.
OVERDUE_GAPS = 20

# The chance that llama.cpp's prompt cache, whose size is a guess, has dropped an entry; and the same while it has never
# been seen to hold as much as it would have to.
LEAST_RISK = 0.1

# The least that is left of the prompt cache's proven size after one miss that contradicts it. At 0: traces +8%.
LARGEST_CUT = 0.8

# A prefill that is under this share of a live session's mean length never waits for admission.
SMALL_PREFILL = 0.25
