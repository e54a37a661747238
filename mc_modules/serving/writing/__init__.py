"""Turns a model, or a version, into the files of a new version, and publishes them."""
