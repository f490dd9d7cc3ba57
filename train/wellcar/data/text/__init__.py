"""Read text."""
