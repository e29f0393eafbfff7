"""A prompt's size and block keys from its bytes alone, with no tokenizer."""
