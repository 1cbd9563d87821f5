"""The stages in their order. Every way into the compiler runs this one list."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from . import profiler
from .files import replacing_file
from .graph import Graph
from .passes import Program, lifting
from .passes.fuse import (
    alignment,
    batch_norms,
    excitation,
    experts,
    folding,
    gating,
    heads,
    joining,
    masking,
    merging,
    pooling,
    rotary,
)
from .passes.quantize import float8, integers, packed_weights
from .passes.simplify import order
from .passes.unpad import padding


@dataclass(frozen=True)
class Stage:
    name: str
    run: Callable[[Program], object]


def _on_each_graph(change: Callable[[Graph], None]) -> Stage:
    def run(program: Program) -> None:
        for graph in program.graphs():
            if not graph.is_mutable:  # A rewrite may let two tensors become one.
                change(graph)

    return Stage(change.__name__, run)


def _compute_only_pooled_tokens(program: Program) -> None:
    """Not where padding is dropped by request: a hidden token must then come back as zeros."""
    if not program.packs:
        _on_each_graph(pooling.compute_only_pooled_tokens).run(program)


STAGES = (
    # One spelling for each thing that a kernel computes. Each pass gives the reason for its place.
    *map(_on_each_graph, order.PASSES),
    # Before the stages that make ops of our own, which it need not know.
    Stage("compute_only_pooled_tokens", _compute_only_pooled_tokens),
    # After layers are merged, and before any fold could turn their integers into floats.
    _on_each_graph(packed_weights.find_quantized_layers),
    _on_each_graph(experts.route_experts),
    _on_each_graph(batch_norms.fold_batch_norms),
    # These two stages read a dense layer as a matmul and a bias, so they come before the fold.
    _on_each_graph(rotary.fuse_rotary),
    _on_each_graph(gating.unpack_gates),
    # Heads and masks change after the search for rotations, which knows only Relax's own attention.
    _on_each_graph(heads.reshape_heads),
    _on_each_graph(masking.shrink_masks),
    # Alignment follows the stages that make products. The fold's moments must see no padding.
    Stage("align_widths", alignment.align_widths),
    _on_each_graph(folding.fold_norms),
    # After the fold, which needs 16-bit weights to centre, and moves the input of a dense layer.
    Stage("quantize", float8.quantize),
    # After the merge, which joins constants, and before the partitioner compiles any in.
    _on_each_graph(integers.simplify_requantizing),
    # After the fold and fp8, which then need to know nothing of pairs.
    _on_each_graph(gating.pair_gates),
    # Gates scale matrices only after every stage that needs a dense layer's to be a weight.
    _on_each_graph(excitation.scale_weights_by_gates),
    _on_each_graph(merging.note_unmerged_layers),
    Stage("partition", Program.partition),
    # After partitioning, so that each workload says how it wants its weights stored.
    Stage("lift_weights", lifting.lift_weights),
    # Before the join, since some fused kernels take packed tokens and some do not.
    Stage("drop_padding", padding.drop_padding),
    Stage("join_calls", joining.join_calls),
    # The sweep follows `drop_padding`, which tracks tokens through plain ops, and adds gathers.
    Stage("sweep", Program.sweep),
    # Last, so that the chain that is timed is the one that runs.
    Stage("choose_kernels", profiler.choose_kernels),
)


def run_stages(program: Program, before: str | None = None, without: str = "") -> Program:
    """Runs every stage that has not yet run, or those that come before a named one."""
    names = [stage.name for stage in STAGES]
    stages = STAGES[: names.index(before) if before else None]
    progress = tqdm(stages[program.stages_run :], unit="stage", leave=False, disable=None, delay=1)
    for stage in progress:
        progress.set_description(stage.name, refresh=False)
        if stage.name != without:
            stage.run(program)
        program.stages_run = number = program.stages_run + 1
        if folder := program.options.dump_dir:
            with replacing_file(
                Path(folder).expanduser() / f"{number:02}-{stage.name}.py"
            ) as draft:
                draft.write_text(program.to_relax().script(), encoding="utf-8")
    return program
