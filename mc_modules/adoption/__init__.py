"""Warm-starts a managed model from a hashed one."""
