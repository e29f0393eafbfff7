"""Reads a command line that was written for SMG or vllm-router."""
