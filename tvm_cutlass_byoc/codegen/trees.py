"""An elementwise tree as the struct that kernels/common/tree.cuh evaluates."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..workloads import Source, Step, Tree, View
from ..workloads.dtypes import BYTES, DTYPES, HALVES
from ..workloads.elementwise import OPS


def tree_struct(
    name: str, tree: Tree, first: int, outputs: Sequence[View], first_output: int, is_fast: bool
) -> str:
    """`first` and `first_output` are the numbers of the operands at which each list starts."""
    sources = ", ".join(_source_types(tree.sources, first))
    results = ", ".join(
        f"Full<{DTYPES[view.dtype].cuda}, {number}>"
        for number, view in enumerate(outputs, first_output)
    )
    anchors = [_wide(step.dtype) for step in tree.steps if step.op == "anchor"] or ["float"]
    anchor = f"Paired<{anchors[0]}>" if len(anchors) > 1 else anchors[0]
    parameters = [f"{_wide(s.view.dtype)} source{n}" for n, s in enumerate(tree.sources)]
    lines = [
        f"    {_wide(step.dtype)} const v{number} = {_expression(tree, number, len(anchors))};"
        for number, step in enumerate(tree.steps)
    ]
    returned = ", ".join(f"v{_before_rounding(tree, result, outputs)}" for result in tree.results)
    return "\n".join(
        [
            f"struct {name} {{",
            f"  using Sources = List<{sources}>;",
            f"  using Outputs = List<{results}>;",
            f"  using Math = Functions<Precision::{_precision(tree, is_fast)}>;",
            f"  __device__ static auto apply({', '.join([f'{anchor} anchor', *parameters])}) {{",
            *lines,
            f"    return make_tuple({returned});",
            "  }",
            "};",
        ]
    )


def _source_types(sources: Sequence[Source], first: int) -> Iterator[str]:
    numbers = itertools.count(first)

    def plain(view: View) -> str:
        return f"{Source(view).kind}<{DTYPES[view.dtype].cuda}, {next(numbers)}>"

    for source in sources:
        parts = [plain(source.view)]
        for index in source.indices:
            parts.append(f"Index<{index.axis}, {str(index.wraps).lower()}, {plain(index.view)}>")
        yield f"Gathered<{', '.join(parts)}>" if source.indices else parts[0]


def _is_narrow_float(dtype: str) -> bool:
    return DTYPES[dtype].is_float and DTYPES[dtype].bytes < 4


def _precision(tree: Tree, is_fast: bool) -> str:
    """The coarsest precision of kernels/common/math.cuh that every result's rounding hides."""
    dtypes = [DTYPES[tree.steps[result].dtype] for result in tree.results]
    if all(dtype.is_float and dtype.bytes == 1 for dtype in dtypes):
        return "kCoarse"
    # Bytes count where the model computes them in 16 bits.
    has_halves = any(step.dtype in HALVES for step in tree.steps)
    is_narrow = all(d.bytes <= 2 and (d.is_float or has_halves) for d in dtypes)
    return "kQuick" if is_narrow or is_fast else "kExact"


def _wide(dtype: str) -> str:
    return "float" if _is_narrow_float(dtype) else DTYPES[dtype].cuda


def _expression(tree: Tree, number: int, anchors: int) -> str:
    step = tree.steps[number]
    arguments = [f"v{argument}" for argument in step.arguments]
    if step.op == "anchor":
        return ("anchor.first", "anchor.second")[int(step.value)] if anchors > 1 else "anchor"
    if step.op == "source":
        return f"source{int(step.value)}"
    if step.op == "constant":
        return _literal(step)
    if step.op == "astype" and not tree.rounds(number):
        return arguments[0]
    if step.op == "astype":
        return f"{_wide(step.dtype)}(convert<{DTYPES[step.dtype].cuda}>({arguments[0]}))"
    return str(OPS[step.op].cuda).format(*arguments)


def _literal(step: Step) -> str:
    if not DTYPES[step.dtype].is_float:
        # In two's complement, since C++ has no literal for the lowest int64.
        return str(int(step.value)) if abs(step.value) < 2**63 else f"{int(step.value) % 2**64}u"
    return float_literal(step.value)


def float_literal(value: float) -> str:
    if math.isnan(value):
        return "NAN"
    return repr(float(value)).replace("inf", "INFINITY")


def _before_saturation(tree: Tree, cast: Step) -> int | None:
    """The `x` in `int8(clip(round(x), -128, 127))`, which is how a float is stored as a byte."""
    if cast.op != "astype" or cast.dtype not in BYTES:
        return None
    if (clip := tree.steps[cast.arguments[0]]).op != "clip" or _wide(clip.dtype) != "float":
        return None
    whole, *bounds = (tree.steps[each] for each in clip.arguments)
    limits = np.iinfo(cast.dtype)
    is_full = [(b.op, b.value) for b in bounds] == [
        ("constant", limits.min),
        ("constant", limits.max),
    ]
    return whole.arguments[0] if is_full and whole.op == "round" else None


def _before_rounding(tree: Tree, result: int, outputs: Sequence[View]) -> int:
    """The store rounds too, and does so two values at a time."""
    step = tree.steps[result]
    if outputs and (unrounded := _before_saturation(tree, step)) is not None:
        return unrounded
    is_last_cast = bool(outputs) and step.op == "astype" and _is_narrow_float(step.dtype)
    if is_last_cast and _wide(tree.steps[step.arguments[0]].dtype) == "float":
        return step.arguments[0]
    return result
