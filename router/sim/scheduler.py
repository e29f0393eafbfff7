"""One rank's continuous batching, as synchronous state that takes time as an argument.

Every decoder gains one token a step, so they are kept as a count and a sum of contexts, and a run
of steps without prefill is priced at once.
"""

import heapq
import math
from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from msgspec import Struct

from actors.blockkeys import TOKEN_BYTES, chain, chain_with_media, media_extras, root_key
from messages.media import MediaSpan
from router.sim.cache import PrefixCache
from router.sim.kv_events import AllCleared, BlocksRemoved, BlocksStored, HostChanged, KvEvent
from router.sim.settings import EngineSettings
from router.sim.sparse_group import SparseGroup
from router.sim.tokenizer import OUTPUT_TOKEN

PREFILL_TOKENS_PER_STEP = 8192
HOST_LOAD_TOKEN_SECS = 3e-6  # 128 KiB over PCIe


class KnownHit(NamedTuple):
    """What a real engine had cached of a prompt. It counts in place of what this cache holds."""

    tokens: int
    needs: int = 0  # but only if this cache holds so many


class Job(Struct, eq=False):
    """One sequence. Its sender gives the first eight fields; the scheduler keeps the rest."""

    tokens: bytes  # the prompt, from `pack_tokens`
    max_tokens: int  # exactly this many are generated
    streamed: bool = False  # also report progress between the first token and the last
    adapter: str | None = None
    salt: str | None = None
    media: list[MediaSpan] = []
    received: bool = False  # another engine has computed its prompt
    known_hit: KnownHit | None = None

    cached_tokens: int = 0
    generated: int = 0  # as last reported
    keys: list[int] = []  # a sender that has hashed the prompt may give these too
    copied: int = 0  # leading keys that it has, with those that a peer has sent
    filled: int = 0  # leading keys that it holds in the cache
    prefilled: int = 0
    computed: int = 0  # leading keys that it has no need to compute, or has computed
    windows: list[int] = []  # positions of the blocks that a hybrid model's sparse group keeps
    first_step: int = 0  # the step that gave its first token

    @property
    def prompt_tokens(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def finished(self) -> bool:
        return self.generated == self.max_tokens


class Scheduler:
    """Call `advance` at `wake_at`; then take what is in `progressed` and `batches`."""

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.cache = PrefixCache(settings.kv_capacity_tokens // settings.block_size)
        self._sparse = None if settings.layers == "dense" else SparseGroup(settings, self.cache)
        host_blocks = settings.host_capacity_tokens // settings.block_size
        # In RAM. As in vLLM, blocks are written there when they are computed.
        self.host = PrefixCache(host_blocks)
        self.waiting = deque[Job]()
        self.wake_at = math.inf  # the end of the steps under way
        self.progressed: list[Job] = []
        self.batches: list[list[KvEvent]] = []
        self.prompt_tokens_total = 0
        self.cached_tokens_total = 0
        self.generated_tokens_total = 0

        self._prefilling: list[Job] = []  # only the last can outlast the step
        self._decoding: dict[Job, None] = {}
        self._context = 0  # summed over the decoders
        self._endings: list[tuple[int, int, Job]] = []  # a heap: last step, arrival, decoder
        self._arrivals = 0
        self._streams = 0
        self._aborted: list[Job] = []
        self._events: list[KvEvent] = []
        self._step = 0  # steps completed
        self._run_started_at = 0.0
        self._run_steps = 0
        self._loaded_tokens = 0  # from the host tier, for the step that is being scheduled

    @property
    def running(self) -> int:
        return len(self._prefilling) + len(self._decoding)

    @property
    def max_context(self) -> int:
        return self.cache.capacity * self.settings.block_size

    def check(self, job: Job) -> None:
        """Raise ValueError for a job that could never run."""
        if not job.tokens or job.max_tokens < 1:
            raise ValueError("The prompt must not be empty, and max_tokens must be at least 1.")
        if (needed := job.prompt_tokens + job.max_tokens) > self.max_context:
            raise ValueError(
                f"This model's maximum context length is {self.max_context} tokens, "
                f"and the request needs {needed}."
            )

    def blocks_held(self, job: Job) -> int:
        """The leading ones, on either tier."""
        self._hash(job)
        return max(len(self.cache.match(job.keys)), len(self.host.match(job.keys)))

    def _hash(self, job: Job) -> None:
        block_bytes = self.settings.block_size * TOKEN_BYTES
        root = root_key(job.adapter, job.salt)
        job.keys = job.keys or chain_with_media(job.tokens, block_bytes, root, job.media)

    def submit(self, job: Job, now: float) -> None:
        self.check(job)
        self._hash(job)
        self.advance(now)
        self.waiting.append(job)
        self._reconsider(now)

    def abort(self, job: Job, now: float) -> None:
        """Drop the job at the end of the current step, unless it has finished."""
        self.advance(now)
        if job in self._decoding or job in self._prefilling:
            self._aborted.append(job)
        elif job in self.waiting:
            self.waiting.remove(job)
        else:
            return
        self._reconsider(now)

    def reset_cache(self) -> bool:
        if cleared := self.cache.clear():
            self.host.clear()
            if self._sparse:
                self._sparse.clear()
            self.batches.append([AllCleared()])
        return cleared

    def advance(self, now: float) -> None:
        """Each step starts when the last one ended, so a late caller causes no drift."""
        while self.wake_at <= now:
            self._end_run()
            self._start_run(self.wake_at)

    def _reconsider(self, now: float) -> None:
        if self.wake_at == math.inf:
            self._start_run(now)
        elif self._run_steps > 1:
            self._run_steps = 1 + bisect_left(range(1, self._run_steps), now, key=self._end_of)
            self.wake_at = self._end_of(self._run_steps)

    def _end_of(self, steps: int, prefill_secs: float = 0.0) -> float:
        costs, decoders = self.settings.costs, len(self._decoding)
        context = steps * self._context + decoders * steps * (steps - 1) // 2
        step_secs = costs.step_secs + decoders * costs.decoder_secs
        decode_secs = steps * step_secs + context * costs.context_token_secs
        secs = decode_secs * self.settings.decode_cost + prefill_secs
        return self._run_started_at + secs / self.settings.speed

    def _start_run(self, now: float) -> None:
        prefill_secs = self._schedule_prefill()
        self._run_started_at = now
        if self._prefilling:
            self._run_steps = 1
        elif self._decoding:
            self._run_steps = self._endings[0][0] - self._step
            if self._streams:
                chunk = self.settings.tokens_per_chunk
                self._run_steps = min(self._run_steps, chunk - self._step % chunk)
        else:
            self._run_steps = 0
        self.wake_at = self._end_of(self._run_steps, prefill_secs) if self._run_steps else math.inf

    def _schedule_prefill(self) -> float:
        budget, secs, costs = PREFILL_TOKENS_PER_STEP, 0.0, self.settings.costs
        pair_secs = costs.attention_pair_secs * self.settings.attention_cost
        job = self._prefilling[0] if self._prefilling else self._admit()
        while job is not None:
            count = min(budget, job.prompt_tokens - job.prefilled)
            secs += count * (costs.prefill_token_secs + pair_secs * (job.prefilled + count / 2))
            job.prefilled += count
            # As in vLLM, blocks count as cached once scheduled: a sibling in this step hits them.
            self._fill(job, job.tokens, job.prefilled // self.settings.block_size)
            budget -= count
            job = self._admit() if budget else None
        loaded, self._loaded_tokens = self._loaded_tokens, 0
        return secs + loaded * HOST_LOAD_TOKEN_SECS

    def _admit(self) -> Job | None:
        if not self.waiting or self.running == self.settings.max_running:
            return None
        job, size = self.waiting[0], self.settings.block_size
        matched = self.cache.match(job.keys)
        evicted = self.cache.admit(matched, self._blocks_for(job))
        if evicted is None:
            return None
        self._announce_evicted(evicted)
        job.filled = job.computed = held = len(matched)
        if self._sparse:
            job.computed = held = self._resume(job, self._sparse)
        if self.host.capacity:
            held = max(held, len(self.host.match(job.keys)), job.copied)
            self._loaded_tokens += (held - job.filled) * size
        # The last prompt token is always computed, for its logits.
        job.prefilled = job.cached_tokens = min(held, (job.prompt_tokens - 1) // size) * size
        self.prompt_tokens_total += job.prompt_tokens
        self.cached_tokens_total += job.cached_tokens
        known = KnownHit(job.prompt_tokens) if job.received else job.known_hit
        if known and held >= known.needs // size:
            job.prefilled = job.cached_tokens = min(known.tokens, job.prompt_tokens - 1)
        self._prefilling.append(self.waiting.popleft())
        return job

    def _blocks_for(self, job: Job) -> int:
        """Output is reserved up front, so that nothing is ever preempted."""
        return -(-(job.prompt_tokens + job.max_tokens) // self.settings.block_size)

    def _resume(self, job: Job, sparse: SparseGroup) -> int:
        """It will leave a checkpoint where it parts from the held blocks, and one at its end."""
        end = (job.prompt_tokens - 1) // self.settings.block_size
        hit = sparse.last_checkpoint(job.keys[: (fork := min(job.filled, end))])
        sparse.keep(job.keys[at] for at in sparse.window(hit))
        job.windows = sorted({*sparse.window(fork), *sparse.window(end)})
        return hit

    def _announce_evicted(self, evicted: list[int]) -> None:
        if evicted:
            by_group = self._sparse.lose(evicted) if self._sparse else (evicted, [])
            self._events.append(BlocksRemoved(*by_group))

    def _fill(self, job: Job, tokens: bytes, end: int) -> None:
        if end <= job.computed:
            return
        known = job.filled + self.cache.fill(job.keys[job.filled : end])
        start, sparse, evicted = known, None, list[int]()
        if self._sparse:  # it computes the blocks after its checkpoint again
            start = job.computed
            in_windows = (job.keys[at] for at in job.windows if start <= at < end)
            sparse, evicted = self._sparse.keep(in_windows)
        job.filled, job.computed = max(job.filled, end), end
        if start < end:
            size = self.settings.block_size * TOKEN_BYTES
            keys, parent = job.keys[start:end], job.keys[start - 1] if start else None
            covered = tokens[start * size : end * size]
            media = media_extras(job.media, size // TOKEN_BYTES, end)[start:] if job.media else []
            more = job.adapter, job.salt, media, sparse, known - start
            self._events.append(BlocksStored(keys, parent, covered, *more))
        self._announce_evicted(evicted)
        if self.host.capacity and end >= job.prompt_tokens // self.settings.block_size:
            # Once the prompt is whole, and again with the answer.
            self._events.append(HostChanged(*self.host.store(job.keys[:end])))

    def _end_run(self) -> None:
        self._step += self._run_steps
        self._context += self._run_steps * len(self._decoding)
        self.generated_tokens_total += self._run_steps * len(self._decoding)
        while self._prefilling and (job := self._prefilling[0]).prefilled == job.prompt_tokens:
            self._start_decoding(self._prefilling.pop(0))
        if self._streams and self._step % self.settings.tokens_per_chunk == 0:
            for job in self._decoding:
                if job.streamed:
                    self._report(job)
        while self._endings and self._endings[0][0] <= self._step:
            self._retire(heapq.heappop(self._endings)[2])
        if self._aborted:
            self._drop_aborted()
        if self._events:
            self.batches.append(self._events)
            self._events = []

    def _start_decoding(self, job: Job) -> None:
        job.first_step = self._step
        self._decoding[job] = None
        self._context += job.prompt_tokens + 1
        self._streams += job.streamed
        self._arrivals += 1
        self.generated_tokens_total += 1
        heapq.heappush(self._endings, (self._step + job.max_tokens - 1, self._arrivals, job))
        self._report(job)

    def _report(self, job: Job) -> None:
        if (generated := self._step - job.first_step + 1) > job.generated:
            job.generated = generated
            self.progressed.append(job)

    def _retire(self, job: Job) -> None:
        self._report(job)
        del self._decoding[job]
        self._context -= job.prompt_tokens + job.generated
        self._streams -= job.streamed
        if (job.prompt_tokens + job.generated - 1) // self.settings.block_size > len(job.keys):
            self._cache_output(job)
        self.cache.release(job.keys, self._blocks_for(job))

    def _cache_output(self, job: Job) -> None:
        """No request can contain it before it ends, so its blocks are cached in one go."""
        tokens = job.tokens + OUTPUT_TOKEN * (job.generated - 1)
        size = self.settings.block_size * TOKEN_BYTES
        root = root_key(job.adapter, job.salt)
        if job.media:
            job.keys = chain_with_media(tokens, size, root, job.media)
        else:
            job.keys += chain(tokens[len(job.keys) * size :], size, (job.keys or [root])[-1])
        self._fill(job, tokens, len(job.keys))

    def _drop_aborted(self) -> None:
        for job in self._aborted:
            if job in self._decoding:
                self._retire(job)
            elif job in self._prefilling:
                self._prefilling.remove(job)
                self.cache.release(job.keys[: job.filled], self._blocks_for(job))
        self._aborted.clear()
        self._endings = sorted(ending for ending in self._endings if ending[2] in self._decoding)
