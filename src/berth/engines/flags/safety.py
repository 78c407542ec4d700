def is_harmless(flag, engine, table):
    return table.is_safe(flag)
