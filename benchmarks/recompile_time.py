"""The CPU time of the README's MiniLM command, over that of only importing the model.

It runs from an empty kernel cache, again unchanged, and with a narrower --batch. Needs no GPU.
"""

import os
import sys
import tempfile

from benchmarks.compile_time import measure

NAME = "sentence-transformers/all-MiniLM-L6-v2"
IMPORT = f"from tvm_cutlass_byoc.frontend import from_huggingface\nfrom_huggingface({NAME!r})"
RUNS = {"from an empty cache": [], "unchanged": [], "with --batch 1:64": ["--batch", "1:64"]}


def main():
    _, importing, _ = measure([sys.executable, "-c", IMPORT], os.environ)
    print(f"importing: {importing:.0f} s of CPU", flush=True)
    with tempfile.TemporaryDirectory() as work:
        command = [sys.executable, "-m", "tvm_cutlass_byoc", "compile", NAME]
        command += ["--no-tune", "--sm", "90", "-o", f"{work}/out"]
        environment = {**os.environ, "TVM_CUTLASS_CACHE": f"{work}/cache"}
        for title, flags in RUNS.items():
            wall, cpu, _ = measure([*command, *flags], environment)
            print(f"{title}: {wall:.0f} s, {cpu:.0f} s of CPU, {cpu / importing:.1f}x", flush=True)


if __name__ == "__main__":
    main()
