"""Readers that turn other servers' configuration files into Berth's recipes."""
