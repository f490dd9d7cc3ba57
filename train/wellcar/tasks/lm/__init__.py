"""Fine-tuning of causal language models, in full or with LoRA."""
