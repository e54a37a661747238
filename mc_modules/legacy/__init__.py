"""Reads what earlier releases stored. Nothing here is needed for data that this one writes."""
