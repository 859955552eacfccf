"""Choosing `dims.ROOM`, the size of whatever has no limit that is known before a call."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from copy import copy
from typing import Generic, TypeVar

from rnnc._errors import InputError
from rnnc._ir import dims
from rnnc._ir.dims import Dim

NAME = str(dims.ROOM)
LEAST = 64  # a call starts with this, or with its longest axis
GROWTH = 4
MOST = 1 << 40
MOST_KEPT = 4096  # for every later call of the same shapes, which one huge size must not slow
SHARE = 0.5  # of the free memory, which a call may grow into
_KEPT_CALLS, _KEPT_SHAPES = 16, 1024

Plan = TypeVar("Plan")
T = TypeVar("T")


class OutOfRoomError(Exception):
    """The call must start again with more room, so that `spare` is not negative at these `sizes`."""

    def __init__(self, spare: Dim, sizes: Mapping[str, int], source: str = "") -> None:
        self.source, self.room = source, sizes[NAME] * GROWTH
        while self.room <= MOST and dims.evaluate(spare, {**sizes, NAME: self.room}) < 0:
            self.room *= 2

    def refusal(self) -> InputError:
        where = f" in {self.source}" if self.source else ""
        return InputError(
            f"a size that depends on the data{where} has outgrown the memory; "
            "check the input for a count that is too large, and give any loop that may not end a limit"
        )


def retried(
    plan: Plan, attempt: Callable[[Plan], T], grown: Callable[[Plan, OutOfRoomError], Plan]
) -> tuple[T, Plan, int]:
    """Starts again until a plan has enough room. Gives the result, that plan, and its room if it is new.

    `grown` raises `InputError` if there is no memory for the next plan.
    """
    room = 0
    while True:
        try:
            return attempt(plan), plan, room
        except OutOfRoomError as shortage:
            plan, room = grown(plan, shortage), shortage.room


class Rooms(Generic[Plan]):
    """Remembers the plan that had enough room for some shapes, since starting again doubles a call's time.

    One huge size must not slow all the later calls of its shapes. So a large plan is kept only once two calls
    agree on it, and is soon tried afresh. Threads may race here, which only shifts those moments.
    """

    def __init__(self) -> None:
        self._small: dict[Hashable, Plan] = {}
        self._large: dict[Hashable, tuple[int, Plan, Iterator[int]]] = {}  # a room, its plan, the calls left

    def run(
        self,
        shapes: Hashable,
        first: Plan,
        attempt: Callable[[Plan], T],
        grown: Callable[[Plan, OutOfRoomError], Plan],
        is_large: Callable[[Plan, int], bool],
    ) -> T:
        """As `retried`. No call is refused for the sake of a large room that another call needed."""
        found = None
        if (last := self._large.get(shapes)) is not None and next(last[2], None) is not None:
            try:
                found = retried(last[1], attempt, grown)
            except InputError:
                self.forget()
        result, plan, room = found or retried(self._small.get(shapes, first), attempt, grown)
        if room and is_large(plan, room):
            is_repeated = self._large.get(shapes, (0,))[0] == room
            _keep(self._large, shapes, (room, plan, iter(range(_KEPT_CALLS if is_repeated else 0))))
        elif room:
            _keep(self._small, shapes, plan)
        return result

    def forget(self) -> None:
        """Drops the large plans."""
        self._large.clear()


def _keep(kept: dict[Hashable, T], shapes: Hashable, value: T) -> None:
    if len(kept) >= _KEPT_SHAPES:
        kept.clear()
    kept[shapes] = value


def is_in(*sizes: Dim) -> bool:
    return dims.ROOM.symbols <= dims.symbols(*sizes)


def among(sizes: dict[str, int], room: int) -> dict[str, int]:
    """A copy of the sizes, of their own class, with this room."""
    sizes = copy(sizes)
    sizes[NAME] = room
    return sizes


def first_room(sizes: Mapping[str, int]) -> int:
    return max([LEAST, *sizes.values()])
