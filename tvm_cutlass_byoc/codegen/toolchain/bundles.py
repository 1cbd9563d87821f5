"""Compiles the kernels that the cache lacks, several to a file.

Each kernel's entry in the cache refers to the bundle that holds it. A library links whole bundles,
so it may hold kernels that it never launches, at about 50 KiB each.
"""

import math
from collections.abc import Iterable
from pathlib import Path

from . import cache
from .nvcc import compile_objects, environment_digest, holds_collective, thread_count

# Reading CUTLASS's headers takes as long as compiling seven kernels.
KERNELS_A_FILE = 24


def compile_bundled(kernels: Iterable[str], sm: int, threads: int | None) -> list[Path]:
    """Object files that hold all of these sources. The files last as long as `cache.using`."""
    # A change to any header counts, or a bundle could bring an outdated copy of another kernel.
    environment = environment_digest(sm)
    entries = {source: cache.entry_for([environment, source]) for source in sorted(set(kernels))}
    bundles = {source: cache.follow(entry) for source, entry in entries.items()}
    objects = {bundle: cache.lookup(bundle) for bundle in bundles.values()}
    missing = [source for source, bundle in bundles.items() if not objects[bundle]]
    threads = thread_count(threads)
    collectives = list(filter(holds_collective, missing))
    others = [source for source in missing if source not in collectives]
    groups = [*_shares(collectives, threads), *_shares(others, threads)]
    built = compile_objects(list(map("\n".join, groups)), sm, threads=threads)
    for group, path in zip(groups, built, strict=True):
        for source in group:
            cache.refer(entries[source], path.parent)
    return [*filter(None, objects.values()), *built]


def _shares(sources: list[str], threads: int) -> list[list[str]]:
    """The files are as few as keep every thread busy."""
    count = min(threads * math.ceil(len(sources) / (threads * KERNELS_A_FILE)), len(sources))
    return [sources[first::count] for first in range(count)]
