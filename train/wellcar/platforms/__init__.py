"""Each platform turns its environment into the same few facts."""
