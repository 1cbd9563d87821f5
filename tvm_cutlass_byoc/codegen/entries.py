"""A partition's entry point: host code that picks a kernel by the sizes of a call."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import tvm_ffi

from ..configs import Config, Plan, fallback
from ..workloads import Buffer, Size, View, Workload
from ..workloads.dtypes import DTYPES
from .trees import float_literal
from .units import Unit, unit_for

_ENTRY = """\
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_{symbol}(
    void*, TVMFFIAny const* values, int count, TVMFFIAny*) {{
  return guarded({label}, [&] {{
{body}
  }});
}}
"""


@dataclass(frozen=True)
class Entry:
    source: str
    units: tuple[Unit, ...]


def entry_for(symbol: str, workload: Workload, plan: Plan) -> Entry:
    signature = workload.signature
    names = [f"size{number}" for number in range(len(signature.symbols))]
    units: list[Unit] = []

    def choice(config: Config) -> str:
        units.append(unit_for(workload, config, plan.options))
        return f"{{{units[-1].function}, {config.knob}}}"

    lines = [f"Arguments arguments(values, count, {len(signature.buffers)});"]
    for number, known in enumerate(signature.symbols):
        high = "INT64_MAX" if known.high is None else known.high
        place = "{}, {}".format(*signature.locate(number))
        read = f"arguments.symbol({place}, {string_literal(known.name)}, {known.low}, {high})"
        lines.append(f"int64_t const {names[number]} = {read};")
    lines += [_expectation(n, buffer, names) for n, buffer in enumerate(signature.buffers)]
    lines.append("Operand const operands[] = {")
    lines += [f"    {_operand(view, signature.buffers, names)}," for view in workload.operands]
    lines += ["};", *_call(workload)]
    for config, limit in zip(plan.configs, (*plan.limits, None), strict=True):
        spare = [] if config.always_takes(workload) else [fallback(workload, plan.options)]
        choices = ", ".join(map(choice, dict.fromkeys([config, *spare])))
        condition = "" if limit is None else f"if ({workload.work.spell(names)} <= {limit}) "
        lines += [
            f"// {config}",
            f"{condition}return arguments.launch(operands, call, {{{choices}}});",
        ]

    body = "\n".join(f"    {line}" for line in lines)
    label = string_literal(f"cutlass.{workload.describe()}")
    return Entry(_ENTRY.format(symbol=symbol, label=label, body=body), tuple(units))


def host_source(entries: Sequence[Entry]) -> str:
    functions = dict.fromkeys(unit.function for entry in entries for unit in entry.units)
    return "\n".join(
        [
            '#include "kernels/common/entry.h"\n',
            "using namespace tvm_cutlass;\n",
            *(f'extern "C" Kernel {function};' for function in functions),
            "",
            *(entry.source for entry in entries),
        ]
    )


def string_literal(text: str) -> str:
    """Any text as a C++ string. Octal escapes never run on into the next character."""
    characters = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(characters)}"'


def _sizes(sizes: Iterable[Size], names: Sequence[str]) -> str:
    return "{" + ", ".join(size.spell(names) for size in sizes) + "}"


def _expectation(number: int, buffer: Buffer, names: Sequence[str]) -> str:
    arguments = [str(number), _sizes(buffer.shape, names)]
    if buffer.dtype:
        dtype = tvm_ffi.dtype(buffer.dtype)
        arguments += [f"DLDataTypeCode({int(dtype.type_code)})", str(dtype.bits)]
    return f"arguments.expect({', '.join(arguments)});"


def _operand(view: View, buffers: Sequence[Buffer], names: Sequence[str]) -> str:
    offset = (view.offset * Size(DTYPES[view.dtype].bytes)).spell(names)
    fields = [
        f"arguments.data({view.buffer}, {offset})",
        _sizes(view.shape, names),
        _sizes(view.strides, names),
        str(buffers[view.buffer].constant).lower(),
    ]
    return f"{{{', '.join(fields)}}}"


def _call(workload: Workload) -> Iterator[str]:
    signature = workload.signature
    yield "Call call{};"
    if workload.scalar:
        yield f"call.scalar = {float_literal(workload.scalar)};"
    if signature.packing is not None:
        yield f"call.packing = static_cast<int const*>(arguments.data({signature.packing}));"
    if signature.has_workspace:
        yield f"call.workspace = arguments.data({len(signature.buffers) - 1});"
        yield f"call.workspace_bytes = {signature.workspace_bytes};"
