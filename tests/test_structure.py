"""The rules of the package's layout that import-linter cannot express."""

import ast
import re
import sys
from pathlib import Path

import workbench
from workbench.engine import all_checks

PACKAGE = Path(workbench.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*(?<!__)")


def imports_torch(tree):
    modules = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules += [
        a.name for node in ast.walk(tree) if isinstance(node, ast.Import) for a in node.names
    ]
    return any(name.split(".")[0] == "torch" or "torchapi" in name for name in modules)


def private_names_in(tree):
    """Those that the file imports from torch, or reads off an object without defining them."""
    nodes = list(ast.walk(tree))
    own = {n.attr for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}
    own |= {n.target.id for n in nodes if isinstance(n, ast.AnnAssign) and hasattr(n.target, "id")}
    own |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
    own |= {"_getframe", "_current_frames", "_replace", "_tracing", "_run_module_as_main"}
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr not in own:
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Constant) and node.value in (
            "_modules",
            "_parameters",
            "_buffers",
        ):
            yield node.value


def test_the_search_for_private_names_finds_them():
    tree = ast.parse("from torch._C import _f\nx._base, self._own\nself._own = vars(m)['_modules']")
    assert set(filter(PRIVATE.fullmatch, private_names_in(tree))) == {
        "_C",
        "_f",
        "_base",
        "_modules",
    }


def test_only_one_small_folder_uses_the_private_names_of_torch():
    assert len(list((PACKAGE / "torchapi").glob("*.py"))) <= 20
    found = {}
    for path in PACKAGE.rglob("*.py"):
        tree = ast.parse(path.read_text("utf-8"))
        if path.parent.name != "torchapi" and imports_torch(tree):
            found[path.name] = set(filter(PRIVATE.fullmatch, private_names_in(tree)))
    assert "mode.py" in found
    assert {name: private for name, private in found.items() if private} == {}


def test_each_check_is_a_file_of_its_own_that_nothing_else_names():
    modules = [check.__module__ for check in all_checks()]
    assert len(set(modules)) == len(modules) > 30
    for check in all_checks():
        assert sys.modules[check.__module__].__doc__.startswith(f"`{check.kind}`: ")
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                imported = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
                assert imported.isdisjoint(modules), path


def test_the_manual_shows_a_real_check_and_names_only_files_that_exist():
    manual = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text("utf-8")
    assert (PACKAGE / "checks" / "regrown_tensor.py").read_text("utf-8") in manual
    named = re.findall(r"`(?:workbench/)?([\w/]+\.py)`", manual)
    assert len(named) > 20
    assert [name for name in named if not any(PACKAGE.rglob(name))] == []
