"""The inference engines that Berth can run.

`base` defines the interface, `registry` holds an adapter for each engine, and `discovery` finds
their installations. Every other package here has all that is specific to one engine.
"""

# TRANSITIONAL
ADAPTERS: dict


def __getattr__(name):
    if name != "ADAPTERS":
        raise AttributeError(name)
    from berth.engines.registry import ADAPTERS

    return ADAPTERS


def dialect_for(plan, served):
    return __getattr__("ADAPTERS")[plan.engine].model_translator(served, plan.replicas[0])
