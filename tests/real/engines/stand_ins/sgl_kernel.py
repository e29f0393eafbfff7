"""Stands in for SGLang's kernels, which its CPU path imports and the tests' model never calls."""

import sys

sys.modules[f"{__name__}.mamba"] = sys.modules[__name__]


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"{__name__}.{name}")

    return missing
