"""Read images, from files or arrays."""
