"""TVM writes the names of kernels, buffers and dimensions into CUDA source as they are."""

import itertools
import re
from collections import defaultdict

import tvm
import tvm_ffi
from tvm import relax

from ..graph.relax_ir import LOWER_BOUNDS, UPPER_BOUNDS

_CAPTURED = "relax.rewrite_cuda_graph.capture_symbolic_vars"


def with_plain_names(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod` with every such name made a C identifier. Relax functions keep theirs for callers."""
    mod = mod.clone()
    taken = {name.name_hint for name in mod.get_global_vars()}
    callees: dict[tvm.ir.GlobalVar, tvm.ir.GlobalVar] = {}
    symbols: dict[str, relax.ExternFunc] = {}
    for old, kernel in mod.functions_items():
        if not isinstance(kernel, tvm.tirx.PrimFunc):
            continue
        symbol = kernel.attrs.get("global_symbol")
        if any(_plain(each) != each for each in (old.name_hint, symbol) if each is not None):
            names = (f"{_plain(old.name_hint)}_{number}" for number in itertools.count())
            taken.add(name := next(each for each in names if each not in taken))
            if symbol is not None:
                kernel = kernel.with_attr("global_symbol", name)
                symbols[symbol] = relax.ExternFunc(name)
            callees[old] = relax.BlockBuilder().add_func(kernel, name)  # It has the kernel's type.
            mod[callees[old]] = kernel
            del mod[old]
    redirections = [
        (tvm.ir.GlobalVar, lambda callee: callees.get(callee, callee)),
        (relax.ExternFunc, lambda callee: symbols.get(callee.global_symbol, callee)),
    ]
    for name, function in mod.functions_items():
        if isinstance(function, relax.Function | tvm.tirx.PrimFunc):
            redirected = tvm_ffi.structural_map(function, redirections) if callees else function
            mod[name] = _with_plain_variables(redirected)
    return mod


def _plain(name: str) -> str:
    return re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)


def _with_plain_variables(function: tvm.ir.BaseFunc) -> tvm.ir.BaseFunc:
    """TVM adds a suffix to a tensor's name. Any other may be a keyword, and gets a prefix."""
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    renamed: dict[relax.Var, relax.Var] = {}

    def prefixed(name: str) -> str:
        return f"v{numbers[name]}_{_plain(name)}"

    def rename(var: relax.Var) -> relax.Var:
        if var not in renamed:
            is_bare = isinstance(var.ty, tvm.ir.PrimType | tvm.tirx.BufferType)
            name = prefixed(var.name) if is_bare else _plain(var.name)
            renamed[var] = var if name == var.name else type(var)(name, var.ty)
            renamed[renamed[var]] = renamed[var]
        return renamed[var]

    function = tvm_ffi.structural_map(function, (relax.Var, rename))
    for key in (LOWER_BOUNDS, UPPER_BOUNDS):
        if bounds := function.attrs.get(key):
            function = function.with_attr(key, {prefixed(old): n for old, n in bounds.items()})
    if captured := function.attrs.get(_CAPTURED):
        function = function.with_attr(_CAPTURED, list(map(prefixed, captured)))
    return function
