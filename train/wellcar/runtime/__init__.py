"""The processes of a job: the supervisor that a platform starts, and its workers."""
