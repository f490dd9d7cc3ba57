"""The process that a platform starts. It imports no torch, so it outlives the crash of a worker."""
