"""The training loop and its parts. It knows no platform, tracker or built-in task."""
