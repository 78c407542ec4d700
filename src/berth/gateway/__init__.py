"""The gateway: the one endpoint in front of every model's replicas.

A request goes from a front end (`frontends/`), which parses it, to the `Router`, which finds its
model, waits for a replica and forwards it. `app.Gateway` puts the two together.
"""
