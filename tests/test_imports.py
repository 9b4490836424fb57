"""`lint-imports` orders the packages. This orders the modules within them too."""

import graphlib

import grimp


def test_no_module_imports_itself_through_others_even_lazily_or_only_for_types():
    graph = grimp.build_graph("megatrain", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # A CycleError names the circle.
    assert order.index("megatrain.building.build") < order.index("megatrain.learning.task")
