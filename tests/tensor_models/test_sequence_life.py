import numpy as np
import pytest

from ropeway import (
    AdmissionTimeoutError,
    BackpressureError,
    ExecutionError,
    InvalidRequestError,
    RequestAbortedError,
)
from ropeway.tensor_models.tensors import from_array
from tests.support.sequence_rig import STATE, row, seen, sequence_rig


def assert_gone(rig, sequence_id):
    with pytest.raises(InvalidRequestError, match="must specify the START flag"):
        rig.send(sequence_id)


def test_an_integer_and_a_string_are_different_ids():
    rig = sequence_rig()
    rig.send(5, "S")
    assert_gone(rig, "5")


def test_the_backlog_is_ordered_by_priority_and_sheds_the_least_urgent():
    rig = sequence_rig(slots=1, max_backlog=5)
    priorities = {1: 0, 2: 9, 3: 3, 4: 2, 5: 0, 6: 4, 7: 1}
    requests = {number: rig.send(number, "SE", priority=p) for number, p in priorities.items()}
    assert [rig.step()[0][0] for _ in range(6)] == [1, 7, 4, 3, 5, 2]
    assert isinstance(rig.failed[requests[6]], BackpressureError)


def test_a_sequence_is_idle_only_with_nothing_queued_or_running():
    rig = sequence_rig(slots=1)
    rig.send(1, "S")
    rig.send(2, "S")
    (slow,) = rig.plan()
    rig.plan(after_s=60)
    rig.commit(slow)
    assert rig.step(0.99) == []
    assert rig.step(0.02) == [[2]]
    assert rig.ended == [(0, 1, "expired")]
    assert_gone(rig, 1)
    rig.step(0.99)
    rig.send(2)  # Its long wait in the backlog did not count.
    assert rig.scheduler.sequences.expired_count == 1


def test_the_earliest_timeout_rejects_a_backlogged_sequence_whole():
    rig = sequence_rig(slots=1)
    seated = [rig.send(1, "S", timeout_us=1), rig.send(1, timeout_us=1)]
    waiting = [rig.send(2, "S", timeout_us=900_000), rig.send(2, timeout_us=1000), rig.send(2)]
    assert rig.step(0.002) == rig.step() == [[1]]
    assert all(isinstance(rig.failed[request], AdmissionTimeoutError) for request in waiting)
    assert not rig.failed.keys() & seated
    assert_gone(rig, 2)


def test_a_cancelled_request_ends_its_sequence_when_it_reaches_the_head():
    rig = sequence_rig()
    _, cancelled, behind = rig.send(1, "S"), rig.send(1), rig.send(1)
    rig.cancel(cancelled)
    assert [rig.step(), rig.step()] == [[[1]], []]
    assert all(isinstance(rig.failed[r], RequestAbortedError) for r in (cancelled, behind))
    assert rig.ended == [(0, 1, "cancelled")]
    assert rig.scheduler.slots.in_use == 0


def test_cancelling_a_running_request_leaves_its_sequence_alive():
    rig = sequence_rig()
    request = rig.send(1, "S")
    (batch,) = rig.plan()
    rig.cancel(request)
    rig.commit(batch)
    rig.send(1)
    assert rig.step() == [[1]]


def test_a_reused_id_starts_only_after_the_end_before_it_has_run():
    rig = sequence_rig()
    for _ in range(2000):
        rig.send(1, "SE")
    assert all(rig.step() == [[1]] for _ in range(2000))
    assert rig.scheduler.slots.in_use == 0


def test_state_advances_only_on_success_and_start_resets_it():
    rig = sequence_rig(STATE)

    def state_seen_by(flags, **outcome):
        request = rig.send(1, flags)
        rig.commit(rig.plan()[0], **outcome)
        return seen(request, "OLD")

    assert state_seen_by("S", outputs={"NEW": row(5)}) == [0]
    assert state_seen_by("", outputs={"NEW": row(6)}, error=ExecutionError()) == [5]
    assert state_seen_by("", outputs={"NEW": row(7, 7)}) == [5]
    assert state_seen_by("", outputs={"NEW": row(8, dtype=np.int32)}) == [5]
    assert state_seen_by("") == [5]
    assert state_seen_by("S", error=ExecutionError()) == [0]
    assert state_seen_by("") == [0]


def test_states_pair_by_entry_and_start_from_their_own_dims(tmp_path):
    (tmp_path / "first").write_bytes(np.array([3, 4, 99], np.int64).tobytes())
    rig = sequence_rig(
        """state [
        { input_name: "A" output_name: "Z" data_type: TYPE_INT64 dims: [-1]
          initial_state { name: "a" data_type: TYPE_INT64 dims: [2] data_file: "first" } },
        { input_name: "B" output_name: "Y" data_type: TYPE_STRING dims: [-1] }]""",
        folder=tmp_path,
    )
    first, second = rig.send(1, "S"), rig.send(1)
    rig.commit(rig.plan()[0], outputs={"Z": row(1, 2, 3), "Y": from_array(np.array([["hi"]]))})
    assert (seen(first, "A"), seen(first, "B")) == ([3, 4], [b""])
    assert (seen(second, "A"), seen(second, "B")) == ([1, 2, 3], [b"hi"])


@pytest.mark.parametrize(
    ("data_type", "sequence_id", "expected"),
    [
        ("UINT64", 2**64 - 1, 2**64 - 1),
        ("INT64", 2**64 - 1, -1),
        ("UINT32", 2**32 + 7, 7),
        ("INT32", 2**31, -(2**31)),
        ("STRING", "雨", "雨".encode()),
    ],
)
def test_the_id_control_in_every_type(data_type, sequence_id, expected):
    control = f"control {{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_{data_type} }}"
    rig = sequence_rig(f'control_input {{ name: "ID" {control} }}')
    assert seen(rig.send(sequence_id, "S"), "ID") == [expected]
    with pytest.raises(InvalidRequestError, match=r"data-type is '\w+', but model 'm' expects"):
        rig.send(1 if data_type == "STRING" else "1", "S")


def test_an_iterative_request_returns_without_start_until_it_is_released():
    rig = sequence_rig("iterative_sequence: true")
    generated, own = rig.send(), rig.send(9, "SE")
    (batch,) = rig.plan()
    assert [(r.sequence_id, r.start, r.end) for r in batch.requests] == [
        (1, True, False),
        (9, True, False),
    ]
    rig.plan(after_s=60)
    rig.commit(batch, rescheduled=[generated, own])
    assert rig.step() == [[1, 9]]
    assert not generated.start
    assert rig.scheduler.slots.in_use == 0


@pytest.mark.parametrize(("state", "survives"), [("", False), (STATE, True)])
def test_a_sequence_outlives_its_process_only_if_the_server_holds_its_state(state, survives):
    rig = sequence_rig(state)
    rig.send(1, "S")
    rig.step()
    queued = rig.send(1)
    rig.send(2, "S")
    rig.scheduler.instance_lost(0, ExecutionError("died"), rig.now)
    assert rig.step() == []
    rig.scheduler.instance_restarted(0)
    assert rig.step() == [[1 if survives else 0, 2]]
    assert (queued in rig.failed) != survives
