"""One kernel's translation unit. It holds no size, so its object file serves every shape."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

from ..kernels import Config
from ..kernels.config import Members
from ..options import Options
from ..workloads import Attention, Workload
from .trees import tree_struct

# The function is weak, since compiles that run at once may each put it in a bundle.
_UNIT = """\
{includes}

namespace tvm_cutlass {{
namespace {name} {{

{structs}

extern "C" __attribute__((weak)) cudaError_t launch_{name}(Call const& call) {{
  return {template}<{arguments}>::launch(call);
}}

}}  // namespace {name}
}}  // namespace tvm_cutlass
"""


@dataclass(frozen=True)
class Unit:
    function: str  # A `Kernel`, as kernels/common/call.h declares it.
    source: str


def unit_for(workload: Workload, config: Config, options: Options) -> Unit:
    template, *headers = config.template(workload)
    includes = "\n".join(f'#include "{header}"' for header in headers)
    members = {**config.members(workload), "kOperands": len(workload.operands)}
    structs = {"Config": _config_struct(members), **_tree_structs(workload, options)}
    text = "\n\n".join([*_attention_epilogue(workload, options), *structs.values()])
    digest = hashlib.sha256((template + text).encode()).hexdigest()[:12]
    name = f"{workload.stored_name.replace('batch_matmul', 'gemm')}_{digest}"
    source = _UNIT.format(
        includes=includes, name=name, structs=text, template=template, arguments=", ".join(structs)
    )
    return Unit(f"launch_{name}", source)


def _config_struct(members: Members) -> str:
    lines = [
        f"  static constexpr auto {name} = {_constant(value)};"
        if name.startswith("k")
        else f"  using {name} = {value};"
        for name, value in members.items()
    ]
    return "\n".join(["struct Config {", *lines, "};"])


def _constant(value: int | str) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _attention_epilogue(workload: Workload, options: Options) -> Iterator[str]:
    """A config names this tree, so that it also reaches the attention in a GEMM's epilogue."""
    last = (workload, *workload.parts)[-1]
    if isinstance(last, Attention) and (tree := last.epilogue):
        places = len(last.inputs) - len(tree.views), last.outputs, len(last.inputs)
        yield tree_struct("AttentionEpilogue", tree, *places, options.use_fast_math)


def _tree_structs(workload: Workload, options: Options) -> dict[str, str]:
    """The trees' operands end the inputs of the call, or of the producer in a fused one."""
    owner = (*workload.parts, workload)[0]
    structs: dict[str, str] = {}
    end = len(owner.inputs)
    for name, tree in reversed(owner.trees.items()):
        outputs = () if structs else owner.outputs
        end -= len(tree.views)
        structs[name] = tree_struct(
            name, tree, end, outputs, len(owner.inputs), options.use_fast_math
        )
    return dict(reversed(structs.items()))
