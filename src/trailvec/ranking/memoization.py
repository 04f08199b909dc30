"""Memoisation of derived values, for as long as the object that they derive from lives."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol

type Cache = dict[object, Any]

_MISSING = object()
_build_lock = threading.RLock()


class CacheOwner(Protocol):
    """An object that stores the results of memoised functions."""

    cache: Cache


def memoize[Owner: CacheOwner, *Arguments, Result](
    function: Callable[[Owner, *Arguments], Result],
) -> Callable[[Owner, *Arguments], Result]:
    """Return a function that stores each result in the `cache` of its first argument.

    Unlike with `functools.cache`, the results are freed together with their owner. There is no lock, so two
    threads may both compute a missing result.

    Args:
        function: A pure function or method. Its further arguments must be positional and hashable.
    """

    @wraps(function)
    def get_result(owner: Owner, /, *arguments: *Arguments) -> Result:
        key = (get_result, arguments)  # Unlike `function`, the wrapper can be pickled by name.
        result: Result = owner.cache.get(key, _MISSING)
        if result is _MISSING:
            result = owner.cache[key] = function(owner, *arguments)
        return result

    return get_result


def memoize_with_lock[Owner: CacheOwner, *Arguments, Result](
    function: Callable[[Owner, *Arguments], Result],
) -> Callable[[Owner, *Arguments], Result]:
    """Return `memoize(function)`, except that one thread computes a missing result while the others wait.

    It suits a table of all items, which the threads of a batch all request at the start.
    """

    @wraps(function)
    def get_result(owner: Owner, /, *arguments: *Arguments) -> Result:
        key = (get_result, arguments)
        if key not in owner.cache:
            with _build_lock:
                if key not in owner.cache:
                    owner.cache[key] = function(owner, *arguments)
        result: Result = owner.cache[key]
        return result

    return get_result
