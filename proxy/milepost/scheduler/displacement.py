"""Price what serving a request would cost the other sessions.

There are two such costs. A candidate *displaces* the cached entries that it overwrites, which their
sessions must prefill again. And a session *crowds* the others when it joins a full backend, or
moves and leaves a copy of itself behind.
"""

from collections.abc import Iterable, Mapping, Sequence

from milepost.core import tuning
from milepost.core.backend_state import BackendState
from milepost.core.prefill_speed import PrefillSpeed
from milepost.core.prompt import Prompt
from milepost.core.protocols import PricingContext
from milepost.core.request import Candidate, Loss, RoutingRequest
from milepost.scheduler.sessions import PINNED_WEIGHT, Sessions

BATCH_SLOTS = 4  # sessions that a batching server takes before it counts as full


def displaced_seconds(
    candidates: Sequence[Candidate], pricing: PricingContext, speed: PrefillSpeed
) -> list[float]:
    """Return, for each of a backend's candidates, how long other sessions will prefill again.

    Two sessions that share a slot for its system prompt overwrite each other on every turn, whereas
    prefilling that prompt a second time is paid once. So a candidate that gives a session a slot of
    its own is credited with that prefill. A new session may never return, so it is credited only
    for an empty slot.
    """
    displaced = [_expected_loss(candidate.losses, pricing, speed) for candidate in candidates]
    if len(candidates) == 1:
        return displaced

    # The candidates that prefill none of the system prompt are those that share a slot for it.
    priced = list(zip(candidates, displaced, strict=True))
    sharing_losses = [seconds for candidate, seconds in priced if not candidate.system_prefill]
    sharing_loss = min(sharing_losses, default=0.0)
    sharing_matters = sharing_loss >= speed.seconds(0, tuning.SCRUB_TOKENS)
    if not sharing_matters:
        return displaced

    for index, (candidate, seconds) in enumerate(priced):
        has_own_slot = seconds <= sharing_loss
        if has_own_slot:
            credit = speed.seconds(0, candidate.system_prefill)
            if pricing.parent is not None:
                displaced[index] -= credit
            elif not candidate.leaving:
                displaced[index] -= credit * tuning.NEW_SESSION_RETURNS
    return displaced


def beyond_own_room(
    request: RoutingRequest, candidates: Sequence[Candidate], displaced: Sequence[float]
) -> list[float]:
    """Return what each candidate on a session's own backend displaces, less what resuming must.

    Sessions that take turns at a server push each other about on every turn. If each paid for that,
    they would all leave, and give up a cache that they have for the sake of one that others might
    use.
    """
    priced = zip(candidates, displaced, strict=True)
    resuming = [seconds for candidate, seconds in priced if request.continues(candidate.source)]
    own_room = max(min(resuming, default=0.0), 0.0)
    return [seconds - own_room for seconds in displaced]


def beyond_turnover(
    candidates: Sequence[Candidate], displaced: Sequence[float], pricing: PricingContext
) -> list[float]:
    """Return what each candidate displaces for a new session, less the prompt cache's turnover.

    A full prompt cache drops its oldest entries for whoever comes next. If a new session paid for
    those, a backend full of conversations that have ended would stand idle beside a crowded one.
    """
    turnover = 0.0
    if any(_only_turns_over(candidate, pricing) for candidate in candidates):
        turnover = max(min(displaced), 0.0)
    return [seconds - turnover for seconds in displaced]


def _only_turns_over(candidate: Candidate, pricing: PricingContext) -> bool:
    """Tell whether all that a candidate takes out of a slot goes to the prompt cache, unpinned."""
    cached = {loss.entry for loss in candidate.losses if loss.cached}
    if not cached or not all(entry in cached for _, entry in candidate.leaving):
        return False
    chances = (pricing.p_return(loss.entry.last_message_hash) for loss in candidate.losses)
    return PINNED_WEIGHT not in chances


def _expected_loss(losses: Iterable[Loss], pricing: PricingContext, speed: PrefillSpeed) -> float:
    """Sum the seconds to prefill each lost entry again, times the chance that it is wanted."""
    expected = 0.0
    for loss in losses:
        session = loss.entry.last_message_hash
        is_own = session == pricing.parent
        if is_own or loss.inevitable:
            continue
        # What is lost is the end of the entry, where a prefill is slowest.
        start = max(loss.entry.length - loss.tokens, 0)
        end = max(loss.entry.length, loss.tokens)
        expected += speed.seconds(start, end) * pricing.p_return(session)
    return expected


def moving_seconds(candidate: Candidate, prompt: Prompt, speed: PrefillSpeed) -> float:
    """Return what it costs, beyond its own prefill, to move a session between servers with slots.

    Such a server keeps whole conversations. The copy that stays behind holds its room until it has
    aged out, and the new one pushes out another session. The mirror may also have given up on a
    copy that the engine still has.
    """
    share = tuning.MOVE_SHARE
    if candidate.files.restore:
        share = tuning.RESTORED_MOVE_SHARE
    return share * speed.seconds(prompt.system_end, prompt.tokens)


def joining_tokens(
    request: RoutingRequest,
    backends: Sequence[BackendState],
    offers: Mapping[str, Sequence[Candidate]],
    sessions: Sessions,
) -> dict[str, float]:
    """Return what a new session pays to join each backend while another is quieter.

    Agents pause between turns, so load is often nil at each decision, and a shared system prompt
    would draw them all to one backend. Prefilling it on a second is paid once, whereas the queues
    and evictions would go on. `offers` has each backend's candidates, by its name.
    """
    if request.origin.side or len(backends) == 1:
        return {}
    n_sessions: dict[str, int] = {}  # with this one
    fullness: dict[str, float] = {}  # sessions for each slot
    for backend in backends:
        name = backend.name
        n_sessions[name] = max(sessions.count(name), backend.busy_slots) + 1
        fullness[name] = n_sessions[name] / (backend.n_slots or BATCH_SLOTS)
    fewest = min(n_sessions.values())
    quietest = min(fullness, key=fullness.__getitem__)
    uncached_on_quietest = uncached_tokens(request, offers[quietest])

    prices: dict[str, float] = {}
    for backend in backends:
        name = backend.name
        has_slot_to_spare = fullness[name] <= 1.0
        if has_slot_to_spare and n_sessions[name] > fewest:
            # It must not draw every session by the noise in its measured speed alone.
            ratio = min(n_sessions[name] / fewest, tuning.MAX_CROWDING)
            share = (ratio - 1) * tuning.SPREAD_SHARE
            prices[name] = share * uncached_tokens(request, offers[name])

        is_crowded = fullness[name] > max(fullness[quietest], 1.0)
        if not is_crowded:
            continue
        ratio = min(fullness[name] / fullness[quietest], tuning.MAX_CROWDING)
        uncached_here = uncached_tokens(request, offers[name])
        if backend.n_slots is None:
            # It has room for everyone, so only the pull of the shared prompt has to be undone.
            pull = min(uncached_on_quietest - uncached_here, request.prompt.system_end)
            prices[name] = max(pull * ratio, 0.0)
        else:
            prices[name] = max(uncached_on_quietest * ratio - uncached_here, 0.0)
    return prices


def uncached_tokens(request: RoutingRequest, candidates: Sequence[Candidate]) -> int:
    """Count the tokens of a prompt that even the best of a backend's candidates must prefill."""
    return request.prompt.tokens - max([candidate.reuse for candidate in candidates])
