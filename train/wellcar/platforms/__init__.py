"""Each platform turns its environment into the same few facts. Nothing else reads its files or variables."""
