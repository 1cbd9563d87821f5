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
    clip = result.args[0]
    if result.dtype not in BYTES or clip.op != "clip" or clip.args[0].op != "round":
        return None
    nodes, zero = [result, clip, clip.args[0]], None
    scaled = nodes[-1].args[0]
    if scaled.op == "add":
        nodes.append(scaled)
        scaled, zero = scaled.args
    if scaled.op != "multiply":
        return None
    (wide, scale), limits = scaled.args, np.iinfo(result.dtype)
    if (
        wide.op != "astype"
        or wide.args[0] is not x
        or [bound.number for bound in clip.args[1:]] != [limits.min, limits.max]
        or any(s.rank or s.dtype != "float32" or s.op == "const" for s in (scale, zero) if s)
    ):
        return None
    return Narrowing((*nodes, scaled, wide), scale, zero)
