"""Deliver a journal to its trackers, through a courier for each."""
