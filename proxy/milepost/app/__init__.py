"""Put a proxy together from its parts, and run it.

`wiring` builds the parts in order, `storage` opens those that keep something on disk or in Redis,
and `proxy` is what the command that started it all gets back.
"""

from milepost.app.proxy import Proxy
from milepost.app.storage import store_limits
from milepost.app.wiring import serving

__all__ = ["Proxy", "serving", "store_limits"]
