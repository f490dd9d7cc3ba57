"""What every other folder stands on. It imports neither torch nor the rest of wellcar."""
