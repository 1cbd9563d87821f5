"""Checks and times kernels on one GPU."""

import functools
import math
import statistics
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from time import sleep
from typing import Any

from ..codegen.units import unit_for
from ..errors import CutlassError
from ..kernels import Config, RunParts, Values
from ..options import Options
from ..passes import Call
from ..workloads import Buffer, Workload
from ..workloads.dtypes import DTYPES
from ..workloads.sizes import product
from .connections import Connection, HarnessError, LocalConnection, RemoteConnection
from .libraries import Libraries
from .servers import Servers

_COLD_BYTES = 128 << 20  # Well past any L2 cache.
_MOST_COPIES = 64
_SCREENING_CALLS = 4  # Enough to see that a config has no chance.
_SECONDS_A_SAMPLE = 1e-3
_WITHIN_REACH = 1.5  # A graph that is this much slower than the best is timed only once.
# After 60 ms of heavy work an H100 meets its power limit, and its speed swings by a quarter.
_REST = 1.0  # For each second of work.


class KernelTimer:
    def __init__(
        self, options: Options, libraries: Libraries, servers: Servers | None = None
    ) -> None:
        self._options, self._libraries, self._servers = options, libraries, servers
        self._connection: Connection | None = None
        try:
            sm, self.gpu = self._call("gpu").split(" ", 1)
        except HarnessError as error:
            advice = f" {servers.advice}" if servers else ""
            raise CutlassError(
                f"Cannot time kernels on {options.tracker or 'the GPU'}: {error}.{advice}"
            ) from None
        self.sm = int(sm)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def faults(
        self, workload: Workload, values: Values, configs: Sequence[Config], plainest: Config
    ) -> dict[Config, str]:
        """What is wrong with each config that does not agree with the plainest kernel."""
        static = workload.at(values)
        outputs = {view.buffer: static.signature.buffers[view.buffer] for view in static.written}

        def run(config: Config, addresses: Sequence[int]) -> None:
            """Outputs start as zeros, since a kernel may write only a slice of one."""
            for number, buffer in outputs.items():
                self._call("fill", addresses[number], _count(buffer), buffer.dtype, 0.0, False)
            self._call("run", self._steps(workload, static, config, addresses))

        faults: dict[Config, str] = {}
        found: list[int] = []
        for config in configs:
            if not found:
                self._call("release")
                # With entries of -1, 0 and 1, every sum is exact in every kernel. That would not
                # last through a fused workload's second part, which needs values near 1.
                numbers = range(len(static.signature.buffers))
                expected = [self._operand(static, n, is_whole=not static.parts) for n in numbers]
                run(plainest, expected)
                found = [
                    self._buffer(outputs[n]) if n in outputs else at
                    for n, at in enumerate(expected)
                ]
            try:
                run(config, found)
                if wrong := sum(
                    self._call(
                        "mismatches", found[number], expected[number], _count(buffer), buffer.dtype
                    )
                    for number, buffer in outputs.items()
                ):
                    faults[config] = f"{wrong} values are wrong"
            except HarnessError as error:
                faults[config], found = str(error), []
        return faults

    def time_alone(
        self, workload: Workload, values: Values, configs: Sequence[Config]
    ) -> dict[Config, float]:
        """Seconds a call. Calls rotate over copies of the weights or, with none, all tensors."""
        self._call("release")
        static = workload.at(values)
        buffers = static.signature.buffers
        tensors = range(len(buffers) - static.signature.has_workspace)
        cold = [number for number in tensors if buffers[number].constant] or tensors
        cold_bytes = sum(_bytes(buffers[number]) for number in cold)
        sets = [[self._operand(static, number) for number in range(len(buffers))]]
        # Large activations push the weights out of L2 by themselves.
        bytes_a_call = max(cold_bytes, sum(map(_bytes, buffers)) // 4, 1)
        for _ in range(min(_COLD_BYTES // bytes_a_call, _MOST_COPIES - 1)):
            sets.append(
                [self._operand(static, n) if n in cold else at for n, at in enumerate(sets[0])]
            )

        def seconds(configs: Sequence[Config], count: int, rounds: int) -> dict[Config, float]:
            steps = [
                b"".join(self._steps(workload, static, config, each) for each in sets[:count])
                for config in configs
            ]
            times = zip(configs, self._time(steps, rounds, _REST), strict=True)
            return {config: time / len(sets[:count]) for config, time in times}

        screened = seconds(configs, _SCREENING_CALLS, 0)
        within_reach = _WITHIN_REACH * min(screened.values())
        timed = seconds([c for c in configs if screened[c] <= within_reach], len(sets), 3)
        # A screening run finds its weights in L2, so it is scaled to the others.
        scale = min(timed.values()) / min(screened.values())
        return {config: timed.get(config, scale * screened[config]) for config in configs}

    def model_timer(
        self, calls: Sequence[Call], values: Mapping[Workload, Values]
    ) -> Callable[[Sequence[Mapping[Workload, Config]]], list[float]]:
        """Lays a model out, and returns what times it under each of several choices of configs."""
        self._call("release")
        statics = {workload: workload.at(at) for workload, at in values.items()}
        last_use = {name: index for index, call in enumerate(calls) for name in call.tensors}
        addresses: dict[Hashable, int] = {}
        # As in a deployed model, a result takes the place of a dead one, which keeps it in L2.
        free: dict[int, list[int]] = defaultdict(list)
        results: dict[Hashable, int] = {}
        for index, call in enumerate(calls):
            static = statics[call.workload]
            for number, name in enumerate(call.tensors):
                if number >= static.outputs[0].buffer:
                    results[name] = _bytes(static.signature.buffers[number])
                if name not in addresses:
                    spare = free[results[name]] if name in results else []
                    addresses[name] = spare.pop() if spare else self._operand(static, number)
            for name in dict.fromkeys(call.tensors):
                if name in results and last_use[name] == index:
                    free[results[name]].append(addresses[name])

        def steps(choice: Mapping[Workload, Config]) -> bytes:
            chosen = {
                w: functools.partial(self._steps, w, statics[w], c) for w, c in choice.items()
            }
            return b"".join(chosen[c.workload]([*map(addresses.get, c.tensors)]) for c in calls)

        # A busy server gives the GPU no rest either.
        return lambda choices: self._time([steps(choice) for choice in choices], 7, rest=0)

    def _time(self, sequences: Sequence[bytes], rounds: int, rest: float) -> list[float]:
        """Medians over rounds that visit every graph, so that a drifting clock favours none."""

        def replay(graph: int, repeats: int) -> float:
            seconds: float = self._call("replay", graph, repeats)
            sleep(rest * seconds * (repeats + 1))  # The harness adds a replay that warms up.
            return seconds

        graphs = [self._call("record", steps) for steps in sequences]
        samples = [[min(replay(graph, 1) for _ in range(2))] for graph in graphs]
        within_reach = _WITHIN_REACH * min(times[0] for times in samples)
        for _ in range(rounds):
            for graph, times in zip(graphs, samples, strict=True):
                if times[0] <= within_reach:
                    repeats = math.ceil(_SECONDS_A_SAMPLE / max(times[0], 1e-5))
                    times.append(replay(graph, repeats))
        return [statistics.median(times[1:] or times) for times in samples]

    def _operand(self, static: Workload, number: int, is_whole: bool = False) -> int:
        """Random values that keep activations near 1. Power, and so speed, depends on them."""
        buffer = static.signature.buffers[number]
        if (values := static.typical_values(number)) is not None:
            address = self._call("allocate", values.nbytes)
            self._call("copy_in", address, values.tobytes())
            return address
        if is_whole:
            return self._buffer(buffer, 1.5, rounds=True)
        is_float = buffer.dtype and DTYPES[buffer.dtype].is_float
        return self._buffer(buffer, 2 * static.typical_magnitude(number) if is_float else 100.0)

    def _buffer(self, buffer: Buffer, spread: float = 1.0, rounds: bool = False) -> int:
        address = self._call("allocate", _bytes(buffer))
        if buffer.dtype:
            self._call("fill", address, _count(buffer), buffer.dtype, spread, rounds)
        return address

    def _steps(
        self, workload: Workload, static: Workload, config: Config, addresses: Sequence[Any]
    ) -> bytes:
        """One call, as the harness's Steps."""
        if isinstance(config, RunParts):
            parts = zip(workload.parts, static.placed_parts, config.configs, strict=True)
            return b"".join(self._steps(*part, addresses) for part in parts)
        head = struct.pack("qq", self._kernel(workload, config), config.runtime_setting)
        return head + _operands(static, addresses)

    def _kernel(self, workload: Workload, config: Config) -> int:
        connection = self._connected()
        if (workload, config) not in self._kernels:
            unit = unit_for(workload, config, self._options)
            if (library := self._libraries[unit]) not in self._uploaded:
                self._uploaded[library] = connection.upload(library)
            self._kernels[workload, config] = self._call(
                "find", self._uploaded[library], unit.function
            )
        return self._kernels[workload, config]

    def _connected(self) -> Connection:
        if self._connection is None:
            harness, servers = self._libraries.harness(), self._servers
            self._connection = (
                RemoteConnection(harness, servers) if servers else LocalConnection(harness)
            )
            self._uploaded: dict[Path, str] = {}
            self._kernels: dict[tuple[Workload, Config], int] = {}
        return self._connection

    def _call(self, function: str, *arguments: Any) -> Any:
        try:
            return self._connected().call(function, *arguments)
        except HarnessError:
            self.close()
            raise


def _operands(static: Workload, addresses: Sequence[Any]) -> bytes:
    """What a launch has whatever its kernel is, laid out as the harness's Step and Operand."""
    workspace = addresses[-1], static.signature.workspace_bytes
    packed = struct.pack("dqqq", static.scalar, *workspace, len(static.operands))
    for view in static.operands:
        start = addresses[view.buffer] + view.offset.coefficient * DTYPES[view.dtype].bytes
        sizes = [size.coefficient for size in (*view.shape, *view.strides)]
        packed += struct.pack("10q", start, *sizes, static.signature.buffers[view.buffer].is_early)
    return packed


def _count(buffer: Buffer) -> int:
    return product(buffer.shape).coefficient


def _bytes(buffer: Buffer) -> int:
    return _count(buffer) * DTYPES[buffer.dtype].bytes if buffer.dtype else 0
