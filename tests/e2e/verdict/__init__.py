"""The verdict of a running router, against what its clients measured."""
