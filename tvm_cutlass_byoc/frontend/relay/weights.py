"""Tell weights from inputs. To Relay, both are parameters of `main`."""

from collections.abc import Container, Mapping

import numpy as np

from ...errors import CutlassError
from ..tracing.inputs import InputSpec
from ..tracing.source import Block, listing
from ..tracing.values import Constant, is_float, stored

_VIEWS = ("cast", "transpose", "reshape", "expand_dims", "broadcast_to", "dyn.broadcast_to")
# The operand that is a weight, and its highest rank.
_WEIGHT_OF = {
    "nn.dense": (1, 2),
    "nn.matmul": (1, 2),
    "nn.batch_matmul": (1, 2),
    "nn.conv2d": (1, 4),
    "take": (0, 2),
}


def bind(
    variables: Mapping[str, InputSpec],
    arrays: Mapping[str, np.ndarray],
    body: Block,
    declared_inputs: Container[str],
) -> dict[str, Constant]:
    """The variables that `arrays` supplies. With no arrays at all, every variable is an input."""
    given = {name: np.asarray(arrays[name]) for name in variables if name in arrays}
    expected = _used_as_weights(variables, body) if arrays else []
    if missing := [name for name in expected if name not in given and name not in declared_inputs]:
        raise CutlassError(
            f"`params` lacks these weights: {listing(missing)}. Pass the parameters that were "
            "saved with this module. If one of these is an input, name it in `shapes`."
        )
    if unsuited := [name for name, array in given.items() if not _suits(array, variables[name])]:
        details = (
            f"{name} is {given[name].dtype}{list(given[name].shape)}, not "
            f"{variables[name].dtype}{variables[name].dims}"
            for name in unsuited
        )
        raise CutlassError(
            f"`params` does not suit the module: {'; '.join(details)}. "
            "Pass the parameters that were saved with it."
        )
    return {name: stored(name, array) for name, array in given.items()}


def _suits(array: np.ndarray, spec: InputSpec) -> bool:
    dims = spec.dims or ()
    if (array.dtype.name, array.ndim) != (spec.dtype, len(dims)):
        return False
    return all(a == b or not isinstance(b, int) for a, b in zip(array.shape, dims, strict=True))


def _used_as_weights(variables: Mapping[str, InputSpec], body: Block) -> list[str]:
    """Vectors after the first parameter, and the tables and matrices that layers take."""
    source: dict[str, str] = {}
    highest_rank: dict[str, int] = {}
    for node in body.nodes:
        operands = [source.get(name, name) for name in node.operands]
        if node.op in _VIEWS and operands:
            source[node.results[0]] = operands[0]
        elif node.op in _WEIGHT_OF and len(operands) == 2:
            position, rank = _WEIGHT_OF[node.op]
            highest_rank[operands[position]] = rank
    return [
        name
        for position, (name, spec) in enumerate(variables.items())
        if is_float(spec.dtype)
        and all(isinstance(dim, int) for dim in spec.dims or ())
        and 0 < len(spec.dims or ()) <= highest_rank.get(name, min(position, 1))
    ]
