"""The names, options and flags that the manual shows."""

import re
from pathlib import Path

import pytest

import tvm_cutlass_byoc as package
from tests.released import encoder
from tvm_cutlass_byoc.cli import main

ROOT = Path(__file__).parents[2]
MANUAL = "".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
OPTIONS = {
    "float32": "3xtf32",
    "use_3xtf32": True,
    "use_fast_math": True,
    "tune": False,
    "profile_all": True,
    "profile_all_alignments": True,
    "find_first_valid": True,
    "split_k_slices": [1, 2],
    "sizes": [{"batch": 2, "seq": 16}],
    "budget": 1.5,
    "log": "tuning.jsonl",
    "tracker": None,
    "use_multiprocessing": False,
    "threads": -1,
    "tmp_dir": "sources",
}


def test_each_import_works():
    statements = set(re.findall(r"^from tvm_cutlass_byoc\S* import [\w, ]+", MANUAL, re.MULTILINE))
    assert len(statements) > 1
    exec("\n".join(statements), {})


def test_each_link_leads_to_a_file():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    prose = {page: re.sub(r"(?s)```.*?```", "", page.read_text()) for page in pages}
    links = [p.parent / x for p in pages for x in re.findall(r"\]\(([\w./]+)[)#]", prose[p])]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_every_option_is_taken_and_a_slip_is_a_cutlass_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mod = package.partition_for_cutlass(encoder.module())
    _, count = package.tune_cutlass_kernels(mod, 90, **OPTIONS)
    assert count == package.num_cutlass_partitions(mod) == len(package.explain(mod).offloaded) > 0
    for sm in (80, 86, 87, 89, 100, 103, 110, 120, 121):
        assert package.tune_cutlass_kernels(mod, sm, tune=False)[1] == count
    with pytest.raises(package.CutlassError, match="smm"):
        package.tune_cutlass_kernels(mod, 90, smm=90)


@pytest.mark.parametrize("command", sorted(set(re.findall(r"tvm-cutlass ([a-z]+)", MANUAL))))
def test_a_command_has_the_flags_of_its_examples(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    examples = " ".join(re.findall(rf"tvm-cutlass {command}\b[^`#\n]*", MANUAL))
    flags = set(re.findall(r"-[\w-]+", capsys.readouterr().out))
    assert set(re.findall(r" (--?[A-Za-z][\w-]*)", examples)) <= flags
