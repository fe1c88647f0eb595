"""Judges a soak from its record."""

from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from .record import Record, per_second

LEAST_SHARE_OF_PEAK = 0.9
MAX_MEMORY_GROWTH_MB = 5
HELD = (
    "ropeway_requests_running",
    "ropeway_requests_waiting",
    "ropeway_queue_depth",
    "ropeway_kv_pages_used",
    "ropeway_state_slots_used",
    "ropeway_sequence_slots_used",
    "ropeway_sequence_open",
    "ropeway_sequence_backlog",
    "nv_inference_pending_request_count",
)
# If one of these never happened, the run says nothing about it.
_PROVOKED = (
    "ropeway_requests_total:rejected",
    "ropeway_requests_total:aborted",
    "ropeway_preemptions_total",
    "ropeway_prefix_hit_tokens_total",
    "ropeway_sequence_expired_total",
)
_OUTCOME_OF_ENDING = {"answered": "length", "rejected": "rejected", "timed_out": "timed_out"}


class Verdict(NamedTuple):
    name: str
    has_passed: bool
    figures: str


def judge(record: Record) -> Iterator[Verdict]:
    for check in (_clients, _generation, _tensors, _log, _same_bits, _returned, _memory, _speed):
        yield check(record)
    counts = {name: round(record.after.metrics[name]) for name in _PROVOKED}
    yield Verdict("Every limit was reached", all(counts.values()), _listed(counts))
    is_clean = record.exit_status == 0 and not record.error_lines
    errors = f"status {record.exit_status}, {len(record.error_lines)} errors in the log"
    yield Verdict("Clean log and exit", is_clean, "; ".join([errors, *record.error_lines[:3]]))


def _clients(record: Record) -> Verdict:
    ledger = record.ledger
    tallies = {"generation": ledger.generation, "tensor": ledger.tensor, "bad": ledger.malformed}
    have_ended = all(tally.total() == 2 * tally["sent"] > 0 for tally in tallies.values())
    parts = [f"{kind}: {_listed(tally)}" for kind, tally in tallies.items()]
    parts += [f"{count} of {what}" for what, count in ledger.surprises.most_common(5)]
    is_well = have_ended and not ledger.surprises
    return Verdict("Every client got a right answer or refusal", is_well, "; ".join(parts))


def _generation(record: Record) -> Verdict:
    """A client that left never learned its outcome, so those may have had any."""
    seen, metrics = record.ledger.generation, record.after.metrics
    prefix = "ropeway_requests_total:"
    counted = {k.removeprefix(prefix): round(v) for k, v in metrics.items() if k.startswith(prefix)}
    agrees = (
        sum(counted.values()) == seen["sent"]
        and all(counted[outcome] >= seen[ending] for ending, outcome in _OUTCOME_OF_ENDING.items())
        and not any(counted[outcome] for outcome in ("failed", "closed", "stop"))
    )
    figures = f"{seen['sent']} sent; the server ended {sum(counted.values())}: {_listed(counted)}"
    return Verdict("The engine counted every request", agrees, figures)


def _tensors(record: Record) -> Verdict:
    seen, metrics = record.ledger.tensor, record.after.metrics
    succeeded = round(metrics["nv_inference_request_success"])
    failed = round(metrics["nv_inference_request_failure"])
    sent = seen["sent"] + record.ledger.malformed["refused by the model"]
    agrees = succeeded + failed == sent and 0 <= succeeded - seen["answered"] <= seen["left"]
    figures = f"{sent} sent; {succeeded} succeeded and {failed} failed"
    return Verdict("The sequence batcher counted every request", agrees, figures)


def _log(record: Record) -> Verdict:
    lines = [line for line in record.request_lines if line["outcome"] != "refused"]
    tokens_by_id = {line["id"]: line["completion_tokens"] for line in lines}
    agrees = (
        len(lines) == len(tokens_by_id) == record.after.metrics["ropeway_requests_total"]
        and record.ledger.tokens_by_id.items() <= tokens_by_id.items()
    )
    return Verdict("One log line for each", agrees, f"{len(lines)} lines")


def _same_bits(record: Record) -> Verdict:
    texts = record.ledger.probe_texts
    figures = f"{texts.total()} probes, {len(texts)} distinct"
    return Verdict("Load changed no answer", len(texts) == 1 and texts.total() > 1, figures)


def _returned(record: Record) -> Verdict:
    after = record.after.metrics
    held = {name: round(after[name]) for name in HELD}
    # A gauge that has been renamed must not pass for one that reads 0.
    is_back = all(name in after for name in HELD) and not any(held.values())
    files = [round(each.metrics["process_open_fds"]) for each in (record.before, record.after)]
    figures = f"held: {_listed(held) or 'nothing'}; open files {files[0]}, then {files[1]}"
    return Verdict(
        "Every page, slot and socket returned", is_back and files[1] <= files[0], figures
    )


def _memory(record: Record) -> Verdict:
    """The first fifth is left out: the pool and the queue are still filling."""
    sizes_mb = [sample.memory_mb for sample in record.overload]
    fifth = max(1, len(sizes_mb) // 5)
    early_mb, late_mb = median(sizes_mb[fifth : 2 * fifth]), median(sizes_mb[-fifth:])
    figures = f"{early_mb:.1f} MB in the second fifth, {late_mb:.1f} MB in the last"
    return Verdict("Flat memory", late_mb - early_mb <= MAX_MEMORY_GROWTH_MB, figures)


def _speed(record: Record) -> Verdict:
    samples, peak = record.overload, record.peak_tokens_per_s
    whole, late = per_second(samples), per_second(samples[-max(2, len(samples) // 3) :])
    figures = (
        f"peak {peak:.1f} tokens/s; overloaded {whole:.1f} ({whole / peak:.0%}), "
        f"and {late:.1f} ({late / peak:.0%}) in the last third"
    )
    is_fast = min(whole, late) >= LEAST_SHARE_OF_PEAK * peak
    return Verdict("Throughput within 10% of the peak", is_fast, figures)


def _listed(counts: Counter[str] | dict[str, int]) -> str:
    names = {name.removeprefix("ropeway_").replace("_total", ""): n for name, n in counts.items()}
    return ", ".join(f"{count} {name}" for name, count in names.items() if count)
