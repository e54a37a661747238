"""A snapshot's data files: what they hold, and where they lie on this machine."""
