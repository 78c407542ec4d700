"""Short ways to write machines, and to read plans."""

GIB = 2**30


def card(number, gib, name=None, *, free_gib=None, backend="cuda", **more):
    sizes = {"memory_bytes": int(gib * GIB), "free_bytes": int((free_gib or gib) * GIB)}
    return {"id": f"{backend}:{number}", "name": name or f"GPU {gib}", **sizes, **more}


def host(gib, cores=32, nodes=1):
    each, size = cores // nodes, gib * GIB // nodes
    numa_nodes = [
        {"id": node, "cpus": f"{node * each}-{(node + 1) * each - 1}", "memory_bytes": size}
        for node in range(nodes)
    ]
    return {"cores": cores, "memory_bytes": gib * GIB, "numa_nodes": numa_nodes}


def groups(placement, model=0):
    return [[d.id for d in replica.devices] for replica in placement.models[model].replicas]


def splits(placement, model=0):
    return [str(replica.parallel) for replica in placement.models[model].replicas]


def flag(replica, name):
    return replica.command[replica.command.index(name) + 1]
