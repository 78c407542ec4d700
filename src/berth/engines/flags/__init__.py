"""An engine's own flags: which it has, which a file may set, and how layers of them merge."""
