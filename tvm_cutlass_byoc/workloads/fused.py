"""Two calls that one kernel may do together. Whether it does is a config like any other."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Generic, Self, TypeVar

import numpy as np

from .base import Buffer, Workload
from .sizes import Size
from .trees import Tree
from .views import Declined, View

Producer = TypeVar("Producer", bound=Workload)
Consumer = TypeVar("Consumer", bound=Workload)


@dataclass(frozen=True)
class Fused(Workload, Generic[Producer, Consumer]):
    """The consumer's first argument is the producer's first result, which nothing else reads.

    Its buffers are both parts' arguments, then both parts' results, then the producer's workspace.
    """

    pair: tuple[Producer, Consumer]  # As each would run alone.
    wiring: tuple[tuple[int, ...], ...]  # The numbers that each part's buffers have here.

    kinds: ClassVar[tuple[type[Workload], type[Workload]]]
    producer_name: ClassVar[str] = "dense layer"  # For the reason of a declined join.

    @classmethod
    def of(
        cls, producer: Producer, consumer: Consumer, names: Sequence[Sequence[Hashable]]
    ) -> tuple[Self, list[Hashable]]:
        """`names` names each part's buffers. Also returns the names of the new ones, in order."""
        pair, first = (producer, consumer), producer.signature
        if first.symbols != consumer.signature.symbols or consumer.signature.has_workspace:
            raise Declined("the two calls do not share one signature")
        # Arguments sort before results, and those before a workspace.
        buffers: dict[Hashable, Buffer] = {}
        ranks: dict[Hashable, int] = {}
        for part, own in zip(pair, names, strict=True):
            first_result = min(view.buffer for view in part.outputs)
            for number, (name, buffer) in enumerate(zip(own, part.signature.buffers, strict=True)):
                is_scratch = part.signature.has_workspace and number == len(own) - 1
                buffers.setdefault(name, buffer)
                ranks.setdefault(name, (number >= first_result) + is_scratch)
        order = sorted(ranks, key=ranks.__getitem__)
        wiring = tuple(tuple(map(order.index, own)) for own in names)
        packing = None if first.packing is None else wiring[0][first.packing]
        signature = replace(first, buffers=tuple(map(buffers.__getitem__, order)), packing=packing)
        fused = cls(signature, consumer.placed(wiring[1], signature).outputs, pair, wiring)
        fused.check()
        return fused, order

    @abstractmethod
    def check(self) -> None:
        """Raises Declined unless the parts fit together as this fusion needs."""

    @cached_property
    def producer(self) -> Producer:
        return self.pair[0].placed(self.wiring[0], self.signature)

    @cached_property
    def consumer(self) -> Consumer:
        return self.pair[1].placed(self.wiring[1], self.signature)

    @property
    def parts(self) -> tuple[Workload, ...]:
        return self.pair

    @property
    def placed_parts(self) -> tuple[Workload, ...]:
        return self.producer, self.consumer

    @property
    def inputs(self) -> tuple[View, ...]:
        passed = self.producer.outputs[0].buffer
        return (*self.producer.inputs, *(v for v in self.consumer.inputs if v.buffer != passed))

    @property
    def written(self) -> tuple[View, ...]:
        return (*self.outputs, *self.producer.written[1:])

    @property
    def trees(self) -> dict[str, Tree]:
        return self.producer.trees

    @property
    def scalar(self) -> float:
        return self.producer.scalar

    @property
    def work(self) -> Size:
        return self.producer.work

    @property
    def flops(self) -> int:
        return sum(part.flops for part in self.pair)

    @property
    def stored_name(self) -> str:
        return "_".join(part.stored_name for part in self.pair)

    @property
    def stored_variant(self) -> object:
        return [part.stored_variant for part in self.pair]

    @property
    def label(self) -> str:
        return "_".join(part.label for part in self.pair)

    @property
    def fused_ops(self) -> list[str]:
        return [op for part in self.pair for op in part.fused_ops]

    def typical_magnitude(self, buffer: int) -> float:
        return self.producer.typical_magnitude(buffer)

    def compute(self, arrays: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
        self.producer.reference(arrays, values)
        return self.consumer.compute(arrays, values)
