"""Replays a trace or a generated workload: in virtual time, or against a running router."""
