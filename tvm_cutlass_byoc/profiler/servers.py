"""The RPC servers that a tracker lists under one key."""

import re
import time

from tvm import rpc

from ..errors import CutlassError

# The tracker takes a moment to hear whether the server of an ended session is free or gone.
_POLLS, _SECONDS_A_POLL = 50, 0.1


class Servers:
    def __init__(self, tracker: str) -> None:
        if not (parts := re.fullmatch(r"(.+):(\d+)/(.+)", tracker)):
            raise CutlassError(f"Option tracker is {tracker!r}; it must be 'host:port/key'.")
        self._tracker, self._address, self._key = tracker, (parts[1], int(parts[2])), parts[3]
        self._count, _ = self._listed_and_free()
        if not self._count:
            raise CutlassError(
                f"The tracker {tracker} has no server with the key {self._key!r}. {self.advice}"
            )

    @property
    def advice(self) -> str:
        # TVM starts CUDA on import where PyTorch is installed, and CUDA fails in a forked process.
        return (
            "Start each server on the GPU host with: "
            f"python -m tvm.exec.rpc_server --no-fork --tracker HOST:PORT --key {self._key}"
        )

    def any_free(self) -> bool:
        _, free = self._listed_and_free()
        return free > 0

    def request(self) -> rpc.RPCSession:
        """Queues for a server that is busy, but not for one that is gone."""
        for _ in range(_POLLS):
            listed, free = self._listed_and_free()
            if listed < self._count:
                raise CutlassError(
                    f"A server of the tracker {self._tracker} has stopped. The log keeps what was "
                    f"timed, so tuning again resumes. {self.advice}"
                )
            if free:
                break
            time.sleep(_SECONDS_A_POLL)
        try:
            return self._connect().request(self._key)
        except RuntimeError as error:
            raise CutlassError(f"Cannot reach a server of {self._tracker}: {error}.") from error

    def _listed_and_free(self) -> tuple[int, int]:
        summary = self._connect().summary()
        listed = sum(server["key"] == f"server:{self._key}" for server in summary["server_info"])
        return listed, summary["queue_info"].get(self._key, {}).get("free", 0)

    def _connect(self) -> rpc.TrackerSession:
        try:
            return rpc.connect_tracker(*self._address)
        except (OSError, OverflowError, RuntimeError) as error:
            raise CutlassError(f"Cannot reach the tracker {self._tracker}: {error}.") from error
