"""Regenerates the tuning log that the package ships: BERT-base and BERT-large, on a Hopper GPU."""

import dataclasses
import itertools
import json
import tempfile
from pathlib import Path

from benchmarks.random_bert import SIZES, random_bert
from tvm_cutlass_byoc.compiling import as_compiled
from tvm_cutlass_byoc.frontend import from_huggingface
from tvm_cutlass_byoc.options import Options
from tvm_cutlass_byoc.profiler import search
from tvm_cutlass_byoc.profiler.log import SHIPPED, Entry

SHAPES = ((1, 128), (8, 128), (32, 384))
LAYERS = 6  # Enough that their weights do not fit in L2.
TIMINGS_KEPT = 8


def ship(log):
    entries = {entry.key: entry for entry in map(Entry.from_line, log.read_text().splitlines())}
    short = (dataclasses.replace(e, timings=e.timings[:TIMINGS_KEPT]) for e in entries.values())
    # The package carries this file, so it goes without the spaces of a log.
    lines = (json.dumps(json.loads(entry.to_line()), separators=(",", ":")) for entry in short)
    SHIPPED.write_text("".join(line + "\n" for line in lines))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        search.SHIPPED, log = Path(scratch, "none.jsonl"), Path(scratch, "log.jsonl")
        for size, shape in itertools.product(SIZES, SHAPES):
            model = from_huggingface(random_bert(size, LAYERS), *shape)
            as_compiled(*model, Options.parse({"sm": 90, "log": log}))
        ship(log)
