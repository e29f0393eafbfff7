"""Reduces a request's body to what routing needs: sizes and block keys."""

from router.prompts.reader import Prompts

__all__ = ["Prompts"]
