"""Berth against its peers, through HTTP: `make bench`."""
