"""What a backend has lately said about itself.

Each replica hears this for itself, so it travels with a request and is never part of a mirror.
"""

import math
from dataclasses import dataclass

USUAL_REPLY_SECONDS = 1.0  # until one has been timed
SHARED_DECODE = 0.02  # each running request slows a reply by about this much


@dataclass(frozen=True, slots=True)
class Sighting:
    backend: str = ""
    held: int = 0  # tokens of this prompt that its KV events show
    whole: bool = False  # no event is missing, so what they do not show is not there
    running: int = 0
    waiting: int = 0
    others: int = 0  # of those running and waiting, the requests that did not come through Milepost
    loading: float = 0.0  # seconds to load the request's model; 0 if it is in memory
    unloaded: float = -math.inf  # when that model was last seen out of memory

    def wait(self, reply_seconds: float, served_since: bool) -> float:
        """Seconds that Milepost's own count of requests does not show."""
        reply = reply_seconds or USUAL_REPLY_SECONDS
        queue = self.waiting * reply / max(self.running, 1)
        return queue + self.others * reply * SHARED_DECODE + (0.0 if served_since else self.loading)
