"""What an operator has asked for at run time. For each subject the latest order stands, whenever it is heard."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Kind = Literal["member", "drain", "pin", "tenant"]

MOST_ORDERS = 4096  # of each kind


@dataclass(frozen=True, slots=True)
class Order:
    """member: a backend's settings as JSON. drain, tenant: True. pin: when it ends. None takes the order back."""

    kind: Kind
    subject: str  # a backend's name, a chain's id, or a backend's name with a tenant's
    value: str | float | None
    at: float


class Orders:
    def __init__(self) -> None:
        self._orders: dict[str, dict[str, Order]] = {}
        self.revision = 0

    def __iter__(self) -> Iterator[Order]:
        return (order for orders in self._orders.values() for order in orders.values())

    def of(self, kind: Kind) -> dict[str, Order]:
        return self._orders.get(kind, {})

    def value(self, kind: Kind, subject: str) -> str | float | None:
        order = self.of(kind).get(subject)
        return order.value if order else None

    def give(self, order: Order) -> bool:
        """False if a later one stands."""
        orders = self._orders.setdefault(order.kind, {})
        if (old := orders.get(order.subject)) and (old.at, repr(old.value)) >= (order.at, repr(order.value)):
            return False
        orders[order.subject] = order
        if len(orders) > MOST_ORDERS:
            del orders[min(orders.values(), key=lambda each: (each.value is not None, each.at)).subject]
        self.revision += 1
        return True
