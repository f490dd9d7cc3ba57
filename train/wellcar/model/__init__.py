"""The saved model: its format, and what can be done with it."""
