"""The files of the package import each other in no circle."""

from graphlib import TopologicalSorter

import grimp


def test_no_circle_of_imports():
    graph = grimp.build_graph("tvm_cutlass_byoc", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    imports["tvm_cutlass_byoc"] = set()  # It imports the public names only as they are used.
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules) > 100
