"""The package's structure: import order, library APIs, contracts and public docstrings."""

import ast
import graphlib
import inspect
import re

import pytest
from helpers import ROOT

import salnet
from salnet.data.dataset import Dataset
from salnet.features.base import FeatureExtractor
from salnet.methods.base import Head, Method, SearchResult
from salnet.model.decision import Decision
from salnet.sklearn import ImageClassifier

# A subpackage may import those before it.
LAYERS = ["utils", "data", "kernels", "neighbors", "features", "methods", "model", "training"]
LAYERS += ["sklearn", "report", "serving", "cli", "__main__"]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text("utf-8")
    )
    for path in (ROOT / "salnet").rglob("*.py")
}
PUBLIC = [getattr(salnet, name) for name in salnet.__all__ if name not in ("report", "sklearn")]
NAMED_TUPLE_API = {"_replace", "_asdict", "_fields", "_make"}
DOCUMENTED_API = {"_exit"}  # os._exit


def list_imports(tree):
    """Qualified names of everything that a module imports, including inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_dependencies(module):
    for name in list_imports(MODULES[module]):
        if name.startswith("salnet."):
            yield name if name in MODULES else name.rpartition(".")[0]


def test_imports_follow_layer_order():
    violations = [
        (module, dependency)
        for module in MODULES.keys() - {"salnet"}
        for dependency in set(list_dependencies(module)) - {"salnet"}
        if LAYERS.index(dependency.split(".")[1]) > LAYERS.index(module.split(".")[1])
    ]
    assert violations == []


def test_imports_have_no_cycle():
    graph = {module: set(list_dependencies(module)) - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_hydra_is_imported_only_by_cli():
    importers = {
        module.split(".")[1]
        for module, tree in MODULES.items()
        if any(name.startswith(("hydra", "omegaconf")) for name in list_imports(tree))
    }
    assert importers == {"cli"}


def test_source_uses_no_private_library_api():
    nodes = [node for tree in MODULES.values() for node in ast.walk(tree)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    defined |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes}
    used |= {part for t in MODULES.values() for name in list_imports(t) for part in name.split(".")}
    private = {name for name in used if re.fullmatch(r"_[a-zA-Z]\w*", name)}
    assert private - defined - NAMED_TUPLE_API - DOCUMENTED_API == set()


@pytest.mark.parametrize(
    "contract", [Dataset, FeatureExtractor, Method, SearchResult, Head, Decision, salnet.Classifier]
)
def test_contract_has_no_any(contract):
    tree = ast.parse(inspect.getsource(contract))
    assert "Any" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


@pytest.mark.parametrize("public", [*PUBLIC, ImageClassifier], ids=lambda public: public.__name__)
def test_public_docstring_has_arguments_and_example(public):
    assert ">>> " in public.__doc__
    if inspect.isclass(public) and issubclass(public, Exception):
        return
    # A subclass may leave inherited arguments to its parents.
    text = " ".join(item.__doc__ or "" for item in getattr(public, "__mro__", [public]))
    documented = set(re.findall(r"\w+", text.partition("Args:")[2]))
    assert set(inspect.signature(public).parameters) <= documented
    if inspect.isfunction(public) and inspect.signature(public).return_annotation is not None:
        assert "Returns:" in text
