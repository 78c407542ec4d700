"""The boundary around the engines: only their own packages know them by name."""

import ast
from pathlib import Path

import berth
from berth.config.settings import ENGINE_NAMES
from berth.engines.registry import ADAPTERS

SOURCE = Path(berth.__file__).parent


def test_every_engine_name_has_an_adapter_of_that_name():
    assert [adapter.name for adapter in ADAPTERS.values()] == list(ENGINE_NAMES)


def test_the_base_package_imports_no_engine():
    imported = {
        node.module
        for path in (SOURCE / "engines/base").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("berth.engines")
    }
    assert imported and all(module.startswith("berth.engines.base") for module in imported)


def test_no_other_package_compares_an_engine_name():
    """The importers are exempt, since Lemonade's and Ray's files name engines themselves."""
    comparisons = [
        f"{path.relative_to(SOURCE)}:{node.lineno}"
        for path in SOURCE.rglob("*.py")
        if not {"engines", "importers"} & set(path.relative_to(SOURCE).parts)
        and any(f'"{name}"' in path.read_text() for name in ENGINE_NAMES)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare)
        and any(isinstance(n, ast.Constant) and n.value in ENGINE_NAMES for n in ast.walk(node))
    ]
    assert comparisons == []
