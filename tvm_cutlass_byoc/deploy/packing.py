"""Moves the tokens that a mask keeps to the first rows of a tensor, and back. TVM runs these ops.

Every index is a count of comparisons, so nothing waits for the host, and no scan is needed.
"""

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

from ..patterns import ir

# A key is padding if its bias is at most this. Models use -1e4, the dtype's lowest, or -inf.
_MASKED = -5000.0


class Packing:
    def __init__(self, builder: relax.BlockBuilder, bias: relax.Var, most_sequences: int) -> None:
        """`bias` is added to attention's scores. Its axes run from the batch to the keys."""
        self._emit = emit = builder.emit
        batch, *_, length = bias.ty.shape.values
        self._tokens = batch * length
        flat_bias = op.astype(op.reshape(bias, (batch, length)), "float32")
        self._keeps = emit(op.greater(flat_bias, relax.const(_MASKED, "float32")))
        sequences, positions, tokens = (emit(_ramp(n)) for n in (batch, length, self._tokens))
        one = relax.const(1, "int32")

        # How many tokens its sequence keeps, up to and including each position.
        is_earlier = op.less_equal(positions, _column(positions))
        ranks = emit(_count(op.logical_and(op.expand_dims(self._keeps, 1), is_earlier)))
        ends = relax.const(np.array([most_sequences, *range(most_sequences + 1)], "int32"))
        before = op.astype(op.less(sequences, _column(ends)), "int32")
        # The number of kept tokens, then the row at which each sequence starts.
        self.table = emit(op.sum(before * _count(self._keeps), axis=-1))
        starts = emit(op.take(self.table, sequences + one))
        self._rows = emit(op.reshape(_column(starts) + ranks - one, (self._tokens,)))

        # The position of each sequence's first, second, ... kept token.
        kept = emit(_count(op.less_equal(op.expand_dims(ranks, 1), _column(positions))))
        kept = emit(op.reshape(kept + _column(sequences) * _scalar(length), (self._tokens,)))
        self.bias = emit(op.reshape(_lookup(op.flatten(bias), kept), bias.ty.shape))
        owners = emit(_count(op.less_equal(starts, _column(tokens))) - one)
        self._origins = emit(
            _lookup(kept, owners * _scalar(length) + tokens - _lookup(starts, owners))
        )

    def pack(self, tensor: relax.Var) -> relax.Var:
        """The rows past the kept tokens hold other tokens, which nothing reads."""
        rows = _lookup(op.reshape(tensor, (self._tokens, -1)), self._origins)
        return self._emit(op.reshape(rows, tensor.ty.shape))

    def unpack(self, tensor: relax.Var) -> relax.Var:
        rows = _lookup(op.reshape(tensor, (self._tokens, -1)), self._rows)
        keeps = op.reshape(self._keeps, (self._tokens, 1))
        rows = op.where(keeps, rows, relax.const(0, ir.dtype(tensor)))
        return self._emit(op.reshape(rows, tensor.ty.shape))


def _ramp(size: tvm.ir.Expr) -> relax.Expr:
    return op.arange(size, dtype="int32")


def _scalar(size: tvm.ir.Expr) -> relax.Expr:
    return op.arange(size, size + 1, dtype="int32")


def _column(vector: relax.Expr) -> relax.Expr:
    return op.expand_dims(vector, -1)


def _count(conditions: relax.Expr) -> relax.Expr:
    return op.sum(op.astype(conditions, "int32"), axis=-1)


def _lookup(table: relax.Expr, rows: relax.Expr) -> relax.Expr:
    return op.take(table, rows, axis=0, mode="clip")
