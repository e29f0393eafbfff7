"""Stands in for SGLang's kernels, which its CPU path imports and the tests' model never calls.

It also gives HiCache what that takes from CUDA: pinned memory, and a copy between the tiers.
"""

import builtins
import sys
from types import SimpleNamespace

import torch

sys.modules[f"{__name__}.mamba"] = sys.modules[__name__]


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"{__name__}.{name}")

    return missing


def _copy(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination[dst_indices] = source[src_indices]


builtins.transfer_kv_direct = _copy  # SGLang imports that name only where there is a GPU
torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=lambda *memory: 0)
