"""What people read about runs: the HTML report, and the table of `wellcar runs`."""
