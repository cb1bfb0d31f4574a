"""Put durations, and what Milepost has spared, in words for a terminal."""

import time

MINUTE = 60
HOUR = 3600
MAX_PRECISE_SECONDS = 10  # below which tenths are shown
NOISE_SECONDS = 0.05  # a gain or loss below this is shown as none


def duration(seconds: float) -> str:
    """Return a duration as `4.2 s`, `3 min 20 s` or `2 h 5 min`."""
    if seconds <= -NOISE_SECONDS:
        return f"-{duration(-seconds)}"
    if seconds < MAX_PRECISE_SECONDS:
        return f"{round(abs(seconds), 1):g} s"
    whole = round(seconds)
    if whole < MINUTE:
        return f"{whole} s"
    if whole < HOUR:
        return f"{whole // MINUTE} min {whole % MINUTE} s"
    return f"{whole // HOUR} h {whole % HOUR // MINUTE} min"


def spared_sentence(total: float, since: float | None, since_start: float) -> str:
    """Say how much waiting Milepost has spared: in all `since` a Unix time, and in this run."""
    if since is None:
        return "Milepost has served no prompt yet."
    verb = "spared"
    if total <= -NOISE_SECONDS:
        verb = "cost"
    day = time.strftime("%Y-%m-%d", time.localtime(since))
    sentence = f"Milepost has {verb} you about {duration(abs(total))} of waiting since {day}"
    if abs(total - since_start) < NOISE_SECONDS:
        return f"{sentence}."
    if since_start <= -NOISE_SECONDS:
        return f"{sentence}. Since its last start it has cost {duration(-since_start)}."
    return f"{sentence}. Since its last start it has spared {duration(since_start)}."
