"""Python's garbage collector: keeping it out of our work, and asking it for every object."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from itertools import chain, compress, repeat, starmap
from operator import call, is_not
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def without_gc(work: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Records form no garbage, yet scanning them took most of the time on a large graph.

    This is no context manager, because Python can raise KeyboardInterrupt on entering any Python
    function, `__exit__` included. It cannot between `finally` and a call of a builtin.
    """

    @functools.wraps(work)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not gc.isenabled():
            return work(*args, **kwargs)
        try:
            gc.disable()
            return work(*args, **kwargs)
        finally:
            gc.enable()

    return run


list_without_gc: Callable[[Iterator[Any]], list[Any]] = without_gc(list)
"""Over an iterator that is made of builtins, no Python code and no other thread runs meanwhile."""


def objects_but_tuples() -> Iterator[Any]:
    """A thread that is still building a tuple gets a SystemError if anything else holds it."""
    heap: list[Any] = []
    kept: list[Any] = []
    fetch = functools.partial(heap.extend, chain.from_iterable(starmap(gc.get_objects, [()])))
    others = compress(heap, map(is_not, map(type, heap), repeat(tuple)))
    steps: list[Any] = [fetch, functools.partial(kept.extend, others), heap.clear]
    try:
        list_without_gc(map(call, steps))
        yield from kept
    finally:
        kept.clear()  # It is one of its own items.
