"""Takes a rank's ids to the ranks that own them, and brings their vectors back."""
