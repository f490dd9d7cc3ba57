"""The built-in tasks, written against the public Task contract. Their settings load without torch."""
