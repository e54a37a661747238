"""A version's tables, read from its mapped files."""
