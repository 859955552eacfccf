"""Timing engines against one another. They share one pool, so none waits for another's threads."""

import statistics
import time
import timeit


def take_turns(calls: dict, seconds: float) -> dict:
    """The median time of each. They take turns call by call, so a slow spell hits all alike."""
    times, end = {name: [] for name in calls}, time.perf_counter() + seconds * len(calls)
    while not all(times.values()) or time.perf_counter() < end:
        for name, call in calls.items():
            call()  # This brings its weights back into the cache.
            times[name].append(timeit.timeit(call, number=1))
    return {name: statistics.median(taken) for name, taken in times.items()}
