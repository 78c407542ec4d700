"""Request, reply and event types that the gateway and the engines share. Nothing here does I/O."""
