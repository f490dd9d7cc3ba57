"""What a job is: its settings, channels, hosts and folders. Imports neither torch nor the rest of wellcar."""
