from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Lru(Generic[Value]):
    """A cache bounded by the total weight of its values. The newest `at_least` always stay."""

    def __init__(self, capacity: int, weigh: Callable[[Value], int] = lambda _: 1, at_least: int = 1) -> None:
        self.capacity, self._at_least = capacity, at_least
        self.weight = 0
        self.values: OrderedDict[Hashable, Value] = OrderedDict()
        self._weigh = weigh

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self.values:
            self.put(key, make())
        self.values.move_to_end(key)
        return self.values[key]

    def put(self, key: Hashable, value: Value) -> None:
        if key in self.values:
            self.weight -= self._weigh(self.values.pop(key))
        self.values[key] = value
        self.weight += self._weigh(value)
        while self.weight > self.capacity and len(self.values) > self._at_least:
            self.weight -= self._weigh(self.values.popitem(last=False)[1])
