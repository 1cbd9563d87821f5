"""Finds the tensor at which a model outgrows float16."""

from collections.abc import Mapping

import numpy as np
import tvm
from tvm import relax

from ..backend.cpu import interpret
from ..compiling import Params
from ..graph import relax_ir


def first_overflow(
    mod: tvm.IRModule, params: Params, inputs: Mapping[str, np.ndarray]
) -> str | None:
    """Names the first float16 tensor that holds an infinity or a NaN, by the weight before it."""
    mod = relax.transform.ToNonDataflow()(mod)
    main, builder = mod["main"], relax.BlockBuilder()
    # The last weight on the way to each variable, after the number of the binding that reads it.
    last_weight: dict[relax.Var, tuple[int, str]] = {}
    names, sums = [], []
    with builder.function("main", list(main.params)):
        for number, binding in enumerate(b for block in main.body.blocks for b in block.bindings):
            builder.emit_normalized(binding)
            var, op = binding.var, relax_ir.op_name(binding.value)
            operands = [x for x in relax_ir.operands(binding.value) if isinstance(x, relax.Var)]
            weights = [(number, x.name) for x in operands if x in main.params and x.name in params]
            if known := weights + [last_weight[x] for x in operands if x in last_weight]:
                last_weight[var] = max(known)
            if op and isinstance(var.ty, relax.TensorType) and relax_ir.dtype(var) == "float16":
                after = f" that follows the weight {max(known)[1]}" if known else ""
                names.append((op, f"the result of the {op.removeprefix('nn.')}{after}"))
                sums.append(builder.emit(relax.op.sum(relax.op.astype(var, "float32"))))
        builder.emit_func_output(relax.Tuple(sums))
    totals = interpret(builder.get(), params)(**inputs) if sums else ()
    for (op, name), total in zip(names, totals, strict=True):
        # A mask may hold -inf, but no product should.
        if not np.isfinite(total) and (op == "matmul" or not np.isneginf(total)):
            return name
    return None
