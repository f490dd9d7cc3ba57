"""Script mode: the supervisor's workers run the user's own program in place of the loop."""
