"""Where a request goes: eligibility, affinity, overlap, the policy's choice, its explanation."""
