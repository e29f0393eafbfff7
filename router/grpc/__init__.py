"""All of gRPC. Such a worker takes and sends tokens, so the router does its HTTP server's work.

requests/    turns a client's body into tokens
transport/   makes a request's calls, and shows them to the gateway as an HTTP response
replies/     turns the tokens that come back into OpenAI's JSON
services/    each engine's messages, and its probes and KV events
client/      HTTP/2 connections and gRPC's framing
"""
