"""Deliver the journal to trackers, from processes that training never waits for."""
