"""Step five: count the request, and pass its record to the access log, spans and trace."""
