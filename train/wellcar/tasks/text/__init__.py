"""Text classification, with any Hugging Face encoder."""
