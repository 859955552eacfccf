"""Storing the next value of a carry, or of a parameter, over the last."""

from collections.abc import Iterable
from dataclasses import replace

from rnnc._schedule import steps
from rnnc._schedule.formulas import Read
from rnnc._schedule.steps import Kernel, Step
from rnnc._schedule.views import Buffer, View


def update_in_place(
    body: list[Step], pairs: Iterable[tuple[View, View]], shared: dict[Buffer, View]
) -> list[Step]:
    """Lets each new value share its old one's memory. If that is unsafe, gives a copy to follow `body`."""
    copies: list[Step] = []
    for old, new in pairs:
        if old.strides == new.strides and _can_overwrite(body, old, new):
            shared[new.memory] = old
        elif 0 not in old.shape:
            copies.append(Kernel(old.shape, [(old, Read(new))], ""))
    return copies


def _can_overwrite(body: list[Step], old: View, new: View) -> bool:
    """Whether each element of the old value is read for the last time before the new one is stored."""
    first = next((index for index, step in enumerate(body) if new.buffer in steps.writes(step)), len(body))
    if any(old.buffer in steps.reads(step) for step in body[first + 1 :]):
        return False
    if first == len(body) or old.buffer not in steps.reads(body[first]):
        return True
    kernel = body[first]
    if not isinstance(kernel, Kernel) or kernel.total is not None:
        return False
    stored = [view for view in kernel.results() if view.buffer is new.buffer]
    same_place = replace(stored[0], buffer=old.buffer, offset=stored[0].offset + old.offset)
    return len(stored) == 1 and all(
        view == same_place for view in kernel.loads() if view.buffer is old.buffer
    )
