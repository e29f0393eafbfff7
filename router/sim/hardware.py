"""Simulated engines with the speed and the cache of real ones.

The costs are fitted to the measurements in NVIDIA's aiconfigurator-core 0.12.0 (Apache-2.0).
`python -m tests.bench.hardware` fits them again, and gives their errors.
"""

from router.sim.settings import EngineSettings, StepCosts

HARDWARE = {
    "reference": EngineSettings(),
    "llama-8b-h100": EngineSettings(
        kv_capacity_tokens=436_000,
        costs=StepCosts(
            step_secs=6.58e-3,
            prefill_token_secs=19e-6,
            attention_pair_secs=1.06e-9,
            decoder_secs=2.28e-6,
            context_token_secs=46.9e-9,
            overhead_secs=0.02,  # assumed
        ),
    ),
    "llama-70b-4xh100": EngineSettings(
        kv_capacity_tokens=673_000,
        costs=StepCosts(
            step_secs=11.1e-3,
            prefill_token_secs=44.6e-6,
            attention_pair_secs=1.33e-9,
            decoder_secs=56.5e-6,
            context_token_secs=25.4e-9,
            overhead_secs=0.0186,
        ),
    ),
    "deepseek-r1-8xh200": EngineSettings(
        kv_capacity_tokens=656_000,
        costs=StepCosts(
            step_secs=8.94e-3,
            prefill_token_secs=28e-6,
            attention_pair_secs=1.26e-9,
            decoder_secs=384e-6,
            context_token_secs=5.04e-9,
            overhead_secs=0.199,
        ),
    ),
}
