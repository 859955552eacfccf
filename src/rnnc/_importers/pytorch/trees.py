"""Nested tuples, lists and dicts."""

from collections.abc import Callable, Iterable
from typing import Any

_NESTS = (tuple, list, dict)


def is_sequence(value: Any) -> bool:
    """A tuple of any kind, or a real list: the symbolic ones are leaves."""
    return isinstance(value, tuple) or type(value) is list


def rebuilt(like: Any, items: Iterable[Any]) -> Any:
    """A sequence of the same type as `like`."""
    return like._make(items) if hasattr(like, "_make") else type(like)(list(items))


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`others` are nested as `tree` is, and give the function's further arguments."""
    if is_sequence(tree):
        return rebuilt(tree, [map_leaves(function, *items) for items in zip(tree, *others, strict=True)])
    if isinstance(tree, dict):
        return {key: map_leaves(function, item, *(o[key] for o in others)) for key, item in tree.items()}
    return function(tree, *others)


def leaves(tree: Any) -> list[Any]:
    if not (is_sequence(tree) or isinstance(tree, dict)):
        return [tree]
    found = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        found += leaves(item) if isinstance(item, _NESTS) else [item]
    return found
