"""A real tracker and real servers on loopback."""

import time
from contextlib import ExitStack, contextmanager

import pytest
from tvm import rpc
from tvm.rpc.tracker import Tracker

from tests.support.worker import NO_PYTORCH

LOOPBACK = "127.0.0.1"


@contextmanager
def tracker_with_servers(count):
    """Yields the option `tracker`."""
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("PYTHONPATH", NO_PYTORCH, prepend=":")
        tracker = Tracker(LOOPBACK, port=39190, port_end=39290, silent=True)
        stack.callback(tracker.terminate)
        place = LOOPBACK, tracker.port
        for _ in range(count):
            server = rpc.Server(
                LOOPBACK, 39300, 39400, tracker_addr=place, key="gpus", silent=True, no_fork=True
            )
            stack.callback(server.terminate)
        deadline = time.monotonic() + 60
        session = rpc.connect_tracker(*place)
        while session.summary()["queue_info"].get("gpus", {}).get("free") != count:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        patch.undo()
        yield f"{LOOPBACK}:{tracker.port}/gpus"
