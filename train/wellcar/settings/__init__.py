"""The settings, and the ways in which they are given: flags, job files and the sweep section."""
