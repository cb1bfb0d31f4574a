"""Every tuned term of a decision, with the growth in tokens prefilled when it is taken out.

The figures come from four workloads:

- *Fleet* is `python -m benchmarks.fleet milepost` over three to six seeds. Its mean moves by up to
  a tenth from run to run, and with the store by 2%.
- *Agents* is `milepost simulate --routers hints` on the first half of the Claude Code trace. Any
  small change moves it by about 3%.
- *Chat* is the same on the first half of the Mooncake trace.
- *Appending agents* is `python -m benchmarks.traces appending`.

These mechanisms have no constant, and stay for the same reason:

- the price of displaced sessions (fleet +29%);
- the credit for a slot of its own (a simulated fleet with four slots and no prompt cache, +37%);
- not charging a session for the room that it needs on its own backend (agents +3%);
- not charging a new session for a prompt cache's turnover (with the store, the appending agents'
  first token is a sixth later);
- scrubs (fleet +27%);
- keeping requests in order (fleet +29%);
- sending a request ahead (the appending agents' first token is a ninth later);
- trusting a prompt cache that keeps being hit (with the store, that token is twice as late);
- the rising bar for saves under the write limit (agents with the store +7%);
- a shorter grace for agents that hardly pause (`python -m benchmarks.crowd --at-once 7` is a third
  slower);
- holding a cached turn in an overfull paged cache (`python -m benchmarks.crowd --at-once 7`, +6%).
"""

# What a second of waiting for a session's own backend counts for. Waiting delays one request,
# whereas a second prefill elsewhere stalls all and pushes others out.
# On a server with slots. At 1: agents +7%. At 0.05 they prefill no less, and wait a tenth longer.
SLOT_AFFINITY_WEIGHT = 0.3
# On a server that batches. At 1: chat +4%, and 3 points less reuse than SMG's rule.
BATCH_AFFINITY_WEIGHT = 0.05

# The most by which a fuller backend multiplies a new session's price. At 1: agents +13%.
MAX_CROWDING = 2.0

# How much a backend with room to spare adds to a new session's prefill, if it has twice the
# sessions of another. At 0: new chats gather on whichever equal backend was timed a little faster.
SPREAD_SHARE = 0.5

# What a move between servers with slots costs, as a share of the conversation's whole prefill.
# At 0: agents +3% to +6% over six seeds, and a simulated fleet +2%.
MOVE_SHARE = 0.5
# The same for a move that restores a file. At 0: thirty agents that only append, on two busy
# simulated backends with the store, +43%.
RESTORED_MOVE_SHARE = 0.2

# The chance that a new session returns, and so gains from a slot of its own. At 1: short chats that
# never return prefill a long system prompt again in each empty slot.
NEW_SESSION_RETURNS = 0.9

# The time that a scrub takes, in tokens of prefill, and so the least loss that is worth a scrub.
# At 0: fleet +15%.
SCRUB_TOKENS = 64

# A session's chance of returning halves after this many of its usual gaps, counted in requests.
# With no such fading: fleet +7% and +8% in two runs, and agents +3%. A simulated fleet shows
# no change over 100 seeds.
OVERDUE_GAPS = 20

# The chance that llama.cpp's prompt cache, whose size is a guess, has dropped an entry. This and
# the next are divided by one more than the number of loads in a row that have worked.
# At 0: fleet with the store +9%.
MIN_RISK = 0.1

# That chance while the cache has never been seen to hold as much as it would have to. At 0.1 the
# store trusts a cache that `--cache-ram 0` has switched off, and the turn after a first side
# request is prefilled whole.
UNPROVEN_RISK = 0.5

# The least share that is left of the prompt cache's proven size after one miss that contradicts it.
# At 0: fleet +10%. A simulated fleet shows no change over 100 seeds.
MIN_SHARE_KEPT = 0.8

# A prefill that is under this share of a live session's mean length never waits for admission.
# At 0: agents on two overloaded paged backends +6%, and twenty that hardly pause +10%.
SMALL_PREFILL = 0.25

# Once requests wait for admission, they are let in only while this share of the cache stays free
# for the live sessions to grow into. At 0: twenty agents on two simulated paged backends +30%.
GROWTH_SHARE = 0.1

# A session's turn at a cache lasts this many times as long as it takes to prefill the whole cache.
# At 0: agents on two overloaded paged backends, with `--admission-wait 60`, +30%.
FILLS_IN_A_TURN = 4.0

# Beside an idle slot, a request waits for a busy one of the same engine for at most this share of
# the time that the busy one spares it.
IDLE_SLOT_WAIT = 0.5

# Beside a free backend that has other sessions, a turn waits for its own backend for up to this
# many times what that spares it. At 1: agents +6%, and a later first token.
OWN_BACKEND_WAIT = 3.0

# The most seconds that a request waits beside a free backend to spare other sessions a prefill.
MAX_WAIT_FOR_OTHERS = 5.0
