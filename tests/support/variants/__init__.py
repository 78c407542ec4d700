"""Every language model family's test cases. Each module here is found by being in this folder.

A module has up to three dictionaries, whose keys become the ids of the tests: `RANDOM`,
`CONVERTED` and `PUBLISHED`. `definitions` describes their values.
"""

from importlib import import_module
from pkgutil import iter_modules


def _collect(table):
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    cases = [case for module in modules for case in getattr(module, table, {}).items()]
    assert len(dict(cases)) == len(cases), f"Two cases in {table} have the same name."
    return dict(cases)


RANDOM, CONVERTED, PUBLISHED = map(_collect, ("RANDOM", "CONVERTED", "PUBLISHED"))
