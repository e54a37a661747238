"""A table joins a map, its weights and its store. A set of them takes a batch's step."""
