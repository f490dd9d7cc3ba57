"""One module for each command: it reads the arguments, and makes one call into the rest."""
