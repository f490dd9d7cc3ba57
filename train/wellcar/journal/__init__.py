"""The one record of a run: JSON Lines that the job appends to, and that trackers and the report read."""
