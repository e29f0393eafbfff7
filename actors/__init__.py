"""The supervised actors, and the channels between them."""
