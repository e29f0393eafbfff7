"""Step three: book a worker and send it the plan, until an answer comes that is not retried."""
