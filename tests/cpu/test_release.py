"""The command that measures the published tables."""

import json
import sys

import pytest

from benchmarks import release
from benchmarks.reports import row
from benchmarks.tables import TABLES, with_table


def test_the_page_has_a_place_for_each_table():
    page = release.PAGE.read_text()
    assert all("new figures" in with_table(page, name, "new figures") for name in TABLES)


@pytest.mark.parametrize("first", [{"is_whole": False}, {"rows": [{"name": "FAILED"}]}])
def test_only_a_table_that_was_cut_or_failed_is_measured_again(first, tmp_path, monkeypatch):
    rows = [row("ours", 17.04, "us"), row("of a copy", 0.5, "x", at_least=0.8)]
    whole = {"gpu": "H100", "is_whole": True, "rows": [{"case": "tanh", **each} for each in rows]}
    reports = [whole | first, whole]

    def run(_command, work):
        work.mkdir(parents=True, exist_ok=True)
        (work / "rows.json").write_text(json.dumps(reports.pop(0)))

    (page := tmp_path / "page.md").write_text("a\n<!-- reductions -->\nold\n<!-- end -->\nb\n")
    monkeypatch.setattr(release, "PAGE", page)
    monkeypatch.setattr(release, "run", run)
    monkeypatch.setattr(sys, "argv", ["release", "reductions", "--work", str(tmp_path)])
    assert "Not measured: reductions" in release.main()
    assert "old" in page.read_text()
    assert [release.main(), release.main()] == [None, None]
    assert page.read_text().endswith("| tanh | 17.0 | 0.50x |\n<!-- end -->\nb\n")
