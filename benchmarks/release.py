"""Measures the tables of docs/performance.md, and writes them into it.

    python -m benchmarks.release --build-only    builds the libraries; needs no GPU
    python -m benchmarks.release [TABLE ...]     measures each table that this code lacks

A table comes from one run on one card, so a run that was cut starts only that table again. The
builds in --work hold no weights, and may be copied to the machine that measures.
"""

import argparse
import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.tables import TABLES, with_table

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/performance.md"


def code_digest():
    """A change to the package outdates every build and figure."""
    files = (ROOT / "tvm_cutlass_byoc").rglob("*.*")
    sources = sorted(path for path in files if path.is_file() and path.suffix != ".pyc")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def whole_report(path):
    """None unless the run ended, and no job of it failed. A missed bar is no failure."""
    report = json.loads(path.read_text()) if path.exists() else {}
    has_failed = any(row["name"].endswith("FAILED") for row in report.get("rows", ()))
    return report if report.get("is_whole") and not has_failed else None


def run(command, work, *flags):
    module, *arguments = command.split()
    place = ["--work", work, "--json", work / "rows.json", "--reuse", *flags]
    subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments, *place], cwd=ROOT)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--work", type=Path, default=Path("out/release"))
    settings, failed = parser.parse_args(), []
    if unknown := set(settings.tables) - TABLES.keys():
        parser.error(f"no table is named {', '.join(sorted(unknown))}")
    root, tried = settings.work.absolute() / code_digest(), set()
    for name in settings.tables:
        table = TABLES[name]
        work = root / re.sub(r"\W+", "-", table.command)
        if table.command not in tried and not whole_report(work / "rows.json"):
            tried.add(table.command)
            run(table.command, work, *["--build-only"] * settings.build_only)
        if report := whole_report(work / "rows.json"):
            PAGE.write_text(with_table(PAGE.read_text(), name, table.markdown(report)))
        elif not settings.build_only:
            failed.append(name)
    return f"Not measured: {', '.join(failed)}. Run this again." if failed else None


if __name__ == "__main__":
    sys.exit(main())
