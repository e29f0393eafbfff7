"""Weighs a request's further sequences, for the policies whose own costs would miss them."""

import numpy as np

from actors.selector.loads.targets import Col
from actors.selector.policy import Candidates, Column


def surplus_sequences(candidates: Candidates) -> Column | None:
    """Those beyond one a request, as far as they make a target the busier. None without any."""
    running = candidates.running
    further = running - candidates._column(Col.REQUESTS)
    return np.minimum(further, running - running.min()) if further.any() else None
