"""The steps to 8 bits that a kernel with no epilogue can take as it stores its result.

float8(x)
int8(clip(round(float32(x) * scale + zero), -128, 127))
"""

from dataclasses import dataclass

import numpy as np

from ..graph import BYTES, HALVES, Node
from ..workloads.dtypes import FLOAT8


@dataclass(frozen=True)
class Narrowing:
    nodes: tuple[Node, ...]  # From the result back to the first that reads `x`.
    scale: Node | None = None
    zero: Node | None = None


def narrowing_of(result: Node, x: Node) -> Narrowing | None:
    """The steps from `x` to `result`, if they are one of the two forms."""
    if result.op != "astype" or x.dtype not in HALVES:
        return None
    if result.dtype in FLOAT8:
        return Narrowing((result,)) if result.args[0] is x else None
    nodes = [result]
    while len(nodes) < 6 and nodes[-1].args and nodes[-1].args[0] is not x:
        nodes.append(nodes[-1].args[0])
    ops = [node.op for node in nodes if node.op != "add" or node not in nodes[3:4]]
    if result.dtype not in BYTES or ops != ["astype", "clip", "round", "multiply", "astype"]:
        return None
    limits, scalars = np.iinfo(result.dtype), [node.args[1] for node in reversed(nodes[3:-1])]
    if (
        nodes[-1].args[0] is not x
        or [bound.number for bound in nodes[1].args[1:]] != [limits.min, limits.max]
        or any(each.rank or each.dtype != "float32" or each.op == "const" for each in scalars)
    ):
        return None
    return Narrowing(tuple(nodes), *scalars)
