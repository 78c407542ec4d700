"""Model lifecycle and engine processes, with each model's request queue and HTTP clients.

Every request waits in `pool.py`, and every token passes through `engine_client.py`.
"""
