"""A partition's entry point: host code that picks a kernel by the sizes of a call."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import tvm_ffi

from ..kernels import Config, Plan, RunParts, fallback, measures
from ..options import Options
from ..workloads import Buffer, Signature, Size, View, Workload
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
class EntryPoint:
    source: str
    units: tuple[Unit, ...]


def entry_for(symbol: str, workload: Workload, plan: Plan) -> EntryPoint:
    writer = _Writer(workload.signature)
    lines = [*writer.checks(workload), *writer.dispatch(workload, plan)]
    label = string_literal(f"cutlass.{workload.describe()}")
    body = "\n".join(_indented(lines, 4))
    return EntryPoint(_ENTRY.format(symbol=symbol, label=label, body=body), tuple(writer.units))


class _Writer:
    """Writes the lines of one entry point, and gathers the kernels that they launch."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._names = signature.size_names
        self.units: list[Unit] = []

    def checks(self, workload: Workload) -> Iterator[str]:
        signature = self._signature
        read = {
            view.buffer for each in (workload, *workload.placed_parts) for view in each.operands
        }
        yield f"Arguments arguments(values, count, {len(signature.buffers)});"
        for number, known in enumerate(signature.symbols):
            high = "INT64_MAX" if known.high is None else known.high
            place = "{}, {}".format(*signature.locate(number))
            size = f"arguments.symbol({place}, {string_literal(known.name)}, {known.low}, {high})"
            yield f"int64_t const {self._names[number]} = {size};"
        for number, buffer in enumerate(signature.buffers):
            if buffer.shape or number in read:  # A scalar that no kernel reads may be on the host.
                yield _expectation(number, buffer, self._names)

    def dispatch(self, workload: Workload, plan: Plan) -> Iterator[str]:
        """Tries the plan's cases in their order."""
        sizes = [measure.spell(self._names) for measure in measures(workload)]
        cases = [(self._sizes_are(values), config) for values, config in plan.timed]
        cases += ((c.condition(workload, plan.options) or "", c) for c in plan.conditionals)
        limits = [" && ".join(map("{} <= {}".format, sizes, each)) for each in plan.limits]
        cases += zip((*limits, ""), plan.configs, strict=True)
        if workload.parts:  # The parts are also the fallback of a fused kernel.
            yield from self._parts(workload, plan)
        if any(config != RunParts() for _, config in cases):
            yield from self._call(workload)
        for condition, config in cases:
            yield f"// {config}"
            yield (condition and f"if ({condition}) ") + self._launch(
                workload, config, plan.options
            )

    def _sizes_are(self, values: Sequence[int]) -> str:
        return " && ".join(map("{} == {}".format, self._names, values))

    def _parts(self, workload: Workload, plan: Plan) -> Iterator[str]:
        yield "auto const run_parts = [&] {"
        for part, part_plan in zip(workload.placed_parts, plan.parts, strict=True):
            yield from _indented(
                ("[&] {", *_indented(self.dispatch(part, part_plan), 2), "}();"), 2
            )
        yield "};"

    def _call(self, workload: Workload) -> Iterator[str]:
        signature = self._signature
        yield "Operand const operands[] = {"
        for view in workload.operands:
            yield f"    {_operand(view, signature.buffers, self._names)},"
        yield from ("};", "Call call{};")
        if workload.scalar:
            yield f"call.scalar = {float_literal(workload.scalar)};"
        if signature.packing is not None:
            yield f"call.packing = static_cast<int const*>(arguments.data({signature.packing}));"
        if signature.has_workspace:
            yield f"call.workspace = arguments.data({len(signature.buffers) - 1});"
            yield f"call.workspace_bytes = {signature.workspace_bytes};"

    def _launch(self, workload: Workload, config: Config, options: Options) -> str:
        if config == RunParts():
            return "return run_parts();"
        may_decline = config.uses_tma or not config.always_takes(workload)
        spare = [fallback(workload, options)] if may_decline and not workload.parts else []
        units = {each: unit_for(workload, each, options) for each in (config, *spare)}
        self.units += units.values()
        choices = ", ".join(
            f"{{{unit.function}, {c.runtime_setting}}}" for c, unit in units.items()
        )
        if workload.parts:
            return f"return arguments.offer(operands, call, {{{choices}}}) ? void() : run_parts();"
        return f"return arguments.launch(operands, call, {{{choices}}});"


def host_source(entries: Sequence[EntryPoint]) -> str:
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
        str(buffers[view.buffer].is_early).lower(),
    ]
    return f"{{{', '.join(fields)}}}"


def _indented(lines: Iterable[str], spaces: int) -> Iterator[str]:
    return (" " * spaces + line for line in lines)
