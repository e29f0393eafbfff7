"""A prompt's tokens as its engine will make them, from a local tokenizer or from a worker."""
