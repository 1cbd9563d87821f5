"""Calls that arrive while another is running then run as one.

No thread is started. The caller at the head of the queue does the work for those behind it, and
then wakes a few of them, who wake the rest. The next head wakes last, so that it does not compete
with them for the GIL, and finds their next calls queued. A lone caller is the head at once.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Threads that wake together fall asleep again on the GIL, and each must then be woken twice.
_WAKING_AT_ONCE = 2


class _Call:
    def __init__(self, items: list[Any], function: Callable[..., np.ndarray], *rest: Any) -> None:
        self.items, self.work = items, (function, *rest)
        self.outcome: np.ndarray | Exception | None = None
        self.asleep = threading.Lock()  # A lock wakes a thread sooner than an event does.
        self.asleep.acquire()


class SharedCalls:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: dict[_Call, None] = {}
        self._to_wake: dict[_Call, None] = {}

    def call(self, function: Callable[..., np.ndarray], items: list[Any], *rest: Any) -> np.ndarray:
        """`function(items, *rest)`, which gives a row for each item.

        Calls that differ in their items alone are joined.
        """
        call = _Call(items, function, *rest)
        group: list[_Call] = []
        try:
            with self._lock:
                waits, self._queue[call] = bool(self._queue), None
            if not waits:
                return function(items, *rest)
            call.asleep.acquire()
            if call.outcome is None:
                with self._lock:
                    group = [each for each in self._queue if each.work == call.work]
                _run(group)
        finally:
            self._leave(call, group)
        outcome, call.outcome = call.outcome, None
        if isinstance(outcome, np.ndarray):
            return outcome
        assert outcome is not None
        raise outcome

    def _leave(self, call: _Call, group: Sequence[_Call]) -> None:
        """After an interrupt, the calls of its group that were not served stay in the queue."""
        with self._lock:
            was_head = next(iter(self._queue), None) is call
            self._queue.pop(call, None)
            self._to_wake.pop(call, None)
            if was_head and self._queue:
                for each in [x for x in group if x.outcome is not None and x in self._queue]:
                    self._to_wake[each] = self._queue.pop(each)
                self._to_wake.update(itertools.islice(self._queue.items(), 1))
            for _ in range(min(len(self._to_wake), _WAKING_AT_ONCE if was_head else 1)):
                del self._to_wake[each := next(iter(self._to_wake))]
                each.asleep.release()


def _run(calls: Sequence[_Call]) -> None:
    """A group that fails is halved, until the error belongs to one caller."""
    function, *rest = calls[0].work
    try:
        rows = function([item for call in calls for item in call.items], *rest)
    except Exception as error:
        if len(calls) == 1:
            calls[0].outcome = error
            return
    else:
        for call in calls:
            # A copy lets the batch's memory go, however long one caller keeps its rows.
            call.outcome, rows = rows[: len(call.items)].copy(), rows[len(call.items) :]
        return
    _run(calls[: len(calls) // 2])
    _run(calls[len(calls) // 2 :])
