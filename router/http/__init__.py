"""A small HTTP/1.1 server and client, built to relay streams cheaply."""
