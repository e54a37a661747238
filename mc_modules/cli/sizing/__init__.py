"""The work of `mc-modules size`: replays, the search for a size, and their reports."""
