from berth.engines.base import FlagTable


def merge(layers, table):
    return table.merge(layers)


def as_meant(flags, table):
    return table.normalize(flags)


def inherited(engine, environ):
    return FlagTable(engine).inherited_source(environ)


def reconciled(layers, engine, table):
    return table.reconcile(layers)
