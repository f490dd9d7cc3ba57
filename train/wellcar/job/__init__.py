"""What a job is: its channels, hosts, folders, code and fingerprint."""
