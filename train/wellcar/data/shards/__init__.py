"""Records read straight from many large files, in an order that can be resumed at any point."""
