"""What a router would have recorded of a run in virtual time."""

from messages.config import Config
from messages.recording import RecordedRequest
from router.sim.replay.virtual import replay_virtual


def replayed(rows, engines, streamed=True):
    results = []
    replay_virtual(rows, Config(), engines, results.append, streamed=streamed)
    return sorted(results, key=lambda result: result.at)


def recording(rows, engines, streamed=True):
    return [
        RecordedRequest(
            timestamp=round(row.timestamp),
            duration=round(1000 * result.total_secs),
            model="sim",
            session_id=str(number),
            input_length=row.input_length,
            hash_ids=row.hash_ids,
            prompt_tokens=row.input_length,
            output_length=row.output_length,
            worker=result.worker,
            queued=round(1000 * result.queued_secs),
            first_token=1000 * result.first_token_secs if streamed else None,
            cached_tokens=result.cached_tokens,
        )
        for number, (row, result) in enumerate(
            zip(rows, replayed(rows, engines, streamed), strict=True)
        )
        if not result.error
    ]
