"""Each of the soak's checks fails for the fault that it is there to find."""

from collections import Counter

import pytest

from benchmarks.soaking.checks import HELD, judge
from benchmarks.soaking.record import Ledger, Record, Sample

ENDED = "ropeway_requests_total"


def sound_record():
    outcomes = {"length": 2, "aborted": 1, "rejected": 1, "timed_out": 1}
    outcomes |= dict.fromkeys(("failed", "closed", "stop"), 0)
    metrics = Counter(
        {
            **dict.fromkeys(HELD, 0),
            **{f"{ENDED}:{outcome}": count for outcome, count in outcomes.items()},
            ENDED: 5,
            "ropeway_preemptions_total": 1,
            "ropeway_prefix_hit_tokens_total": 16,
            "ropeway_sequence_expired_total": 1,
            "nv_inference_request_success": 2,
            "nv_inference_request_failure": 1,
            "process_open_fds": 20,
        }
    )
    ledger = Ledger(
        generation=Counter(sent=5, answered=2, left=1, rejected=1, timed_out=1),
        tensor=Counter(sent=3, answered=2, left=1),
        malformed=Counter(sent=1, refused=1),
        tokens_by_id={"a": 7},
        probe_texts=Counter(same=2),
    )
    lines = [{"id": name, "outcome": "length", "completion_tokens": 7} for name in "abcde"]
    rest = Sample(0, metrics, 500)
    return Record(ledger, 105, overload(), Sample(0, metrics.copy(), 500), rest, lines, [], 0)


def overload(tokens=lambda s: 100 * s, memory_mb=lambda s: 500):
    return [
        Sample(s, Counter(ropeway_generated_tokens_total=tokens(s)), memory_mb(s))
        for s in range(60)
    ]


FAULTS = [
    ("Every client", lambda r: r.ledger.surprises.update(["a wrong sum"])),
    ("Every client", lambda r: r.ledger.malformed.update(sent=1)),
    ("The engine", lambda r: r.after.metrics.update({f"{ENDED}:length": 1})),
    (
        "The engine",
        lambda r: r.after.metrics.update({f"{ENDED}:length": -1, f"{ENDED}:aborted": 1}),
    ),
    ("The sequence", lambda r: r.after.metrics.update(nv_inference_request_failure=-1)),
    ("One log line", lambda r: r.request_lines.pop()),
    ("One log line", lambda r: r.request_lines.append(r.request_lines[0])),
    ("One log line", lambda r: r.ledger.tokens_by_id.update(a=8)),
    ("Load changed", lambda r: r.ledger.probe_texts.update(other=1)),
    ("Every page", lambda r: r.after.metrics.update(ropeway_kv_pages_used=1)),
    ("Every page", lambda r: r.after.metrics.update(ropeway_sequence_slots_used=1)),
    ("Every page", lambda r: r.after.metrics.pop("ropeway_kv_pages_used")),
    ("Every page", lambda r: r.after.metrics.update(process_open_fds=1)),
    ("Flat memory", lambda r: setattr(r, "overload", overload(memory_mb=lambda s: 500 + s / 5))),
    ("Throughput", lambda r: setattr(r, "peak_tokens_per_s", 112)),
    ("Throughput", lambda r: setattr(r, "overload", overload(lambda s: 120 * s - s * s / 3))),
    ("Every limit", lambda r: r.after.metrics.update(ropeway_preemptions_total=-1)),
    ("Clean log", lambda r: r.error_lines.append("Traceback")),
    ("Clean log", lambda r: setattr(r, "exit_status", -15)),
]


def failures(record):
    return [verdict.name for verdict in judge(record) if not verdict.has_passed]


def test_a_sound_run_passes():
    assert failures(sound_record()) == []


@pytest.mark.parametrize(("check", "spoil"), FAULTS)
def test_a_fault_fails_its_own_check(check, spoil):
    record = sound_record()
    spoil(record)
    (failed,) = failures(record)
    assert failed.startswith(check)
