"""The time and the peak RAM of `tvm-cutlass compile` for BERT-large on two cores, without tuning.

It runs from an empty kernel cache and from a full one, each into a new folder. Needs no GPU.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.random_bert import random_bert

CORES = 2


def measure(command, environment):
    """Wall seconds, CPU seconds, and the peak in GiB of all of the command's processes together."""
    start, before, peak = time.perf_counter(), sum(os.times()[2:4]), 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start, sum(os.times()[2:4]) - before, peak / 2**30


def resident_bytes(pid):
    total = 0
    with contextlib.suppress(OSError):  # It has just ended.
        total = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(map(resident_bytes, children.read_text().split()))
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", default="8")
    parser.add_argument("--seq", default="128")
    given = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with tempfile.TemporaryDirectory() as work:
        random_bert("large").save_pretrained(f"{work}/bert")
        command = [sys.executable, "-m", "tvm_cutlass_byoc", "compile", f"{work}/bert", "--no-tune"]
        command += ["--batch", given.batch, "--seq", given.seq, "--sm", "90", "-o"]
        for cache in ("empty", "full"):
            environment = {**os.environ, "TVM_CUTLASS_CACHE": f"{work}/cache"}
            wall, cpu, ram = measure([*command, f"{work}/{cache}"], environment)
            print(f"{cache} cache: {wall:.0f} s ({cpu:.0f} s of CPU), {ram:.1f} GiB", flush=True)


if __name__ == "__main__":
    main()
