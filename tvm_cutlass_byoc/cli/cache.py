"""Show the cache of compiled kernels and builds, or remove what no compile is using."""

import argparse

from ..codegen.toolchain import cache
from ..errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prune",
        nargs="?",
        const="0",
        metavar="GIB",
        help="remove the least recently used entries down to this size; default 0",
    )


def run(arguments: argparse.Namespace) -> None:
    limit, sizes = cache.size_limit(), cache.sizes()
    if arguments.prune is not None:
        cache.prune(cache.gibibytes(arguments.prune, "--prune"))
        gone = [sizes.pop(entry) for entry in list(sizes) if not entry.exists()]
        print(f"Removed {len(gone)} entries, of {sum(gone) / 2**20:.1f} MiB.")
    print(
        f"{printable(str(cache.cache_dir()))} holds {len(sizes)} entries, in "
        f"{sum(sizes.values()) / 2**20:.1f} MiB of at most {limit / 2**30:g} GiB."
    )
