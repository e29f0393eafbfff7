"""Step two: reduce the request to a `Plan`, which is enough to send it to any worker."""
