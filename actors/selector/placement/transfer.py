"""Which targets could copy more of a prompt from a peer's host tier, and what that would take."""

from urllib.parse import urlsplit

import numpy as np
from msgspec import Struct

from actors.selector.loads.model_rows import ModelRows
from actors.selector.loads.reference_time import prefill_secs
from actors.selector.loads.table import Table
from actors.selector.loads.targets import Col, TargetState
from messages.routing import Column, TransferHint

MIN_TRANSFER_TOKENS = 2048
_SETUP_SECS = 0.02  # the engines first ask each other what is there, a step of each


class Transfers(Struct):
    """The columns go by position in a model's targets."""

    source: TargetState
    hinted: Column  # tokens that each would be told to copy; 0 where it would not
    tokens: Column  # the same, but 0 too where copies have been failing
    secs: Column  # the time to copy `tokens`

    def hint(self, position: int) -> TransferHint | None:
        if not (tokens := int(self.hinted.item(position))):
            return None
        worker, rank = self.source.worker, self.source.rank
        # Engines know each other by this text, so its case and brackets are kept.
        host, _, port = urlsplit(worker.spec.kv_p2p or "").netloc.rpartition(":")
        its_port = int(port) + worker.facts.first_rank + rank
        return TransferHint(worker.id, worker.url, rank, host, its_port, tokens)


def transfers_of(
    table: Table,
    model: ModelRows,
    prompt_tokens: int,
    offered: Column,
    held: Column,
    tokens_per_sec: float,
) -> Transfers | None:
    """`offered` is what trusted feeds show on the host tier alone, and `held` is on any tier."""
    offered = offered * model.transfers_kv
    if (position := _source(table, model, offered)) is None:
        return None
    source, reach, columns = model.targets[position], offered.item(position), table.readonly
    gain = reach - held
    secs = _SETUP_SECS + gain / tokens_per_sec
    saved = prefill_secs(prompt_tokens, held, model.shape)
    saved -= prefill_secs(prompt_tokens, reach, model.shape)
    worthwhile = (
        model.transfers_kv
        & (gain >= MIN_TRANSFER_TOKENS)
        & (secs < saved * columns[Col.SLOWNESS][model.rows])
        # Blocks of another size have other hashes.
        & (columns[Col.BLOCK_SIZE][model.rows] == table.cells[Col.BLOCK_SIZE][source.row])
    )
    if not worthwhile.any():
        return None
    counted = worthwhile
    if table.failing_transfers:  # they still get hints, or a cure would never show
        failing = np.isin(columns[Col.WORKER_ID][model.rows], list(table.failing_transfers))
        counted = worthwhile & ~failing
    return Transfers(source, gain * worthwhile, gain * counted, secs * counted)


def _source(table: Table, model: ModelRows, offered: Column) -> int | None:
    """Who holds the most, and then has the fewest requests. One that is draining will do."""
    holders = np.flatnonzero(offered >= MIN_TRANSFER_TOKENS)
    running = table.readonly[Col.RUNNING][model.rows[holders]]
    for position in holders[np.lexsort((running, -offered[holders]))].tolist():
        load = model.targets[position].load
        if load.health == "ready" and load.breaker != "open":
            return int(position)
    return None
