import pytest

from ropeway import AdmissionTimeoutError, BackpressureError, RequestAbortedError
from tests.support.sequence_rig import CONTROLS, STATE, Rig, seen, sequence_rig


def started(rig, *sequence_ids):
    for sequence_id in sequence_ids:
        rig.send(sequence_id, "S")
    return rig.step()


def test_start_takes_the_lowest_free_slot_across_instances():
    rig = sequence_rig(slots=2, instances=2)
    assert started(rig, 1, 2, 3, 4) == [[1, 3], [2, 4]]
    rig.send(2, "E")
    rig.send(3, "E")
    assert rig.step() == [[0, 3], [2]]
    assert started(rig, 5) == [[5]]
    assert started(rig, 6) == [[0, 6]]


def test_padding_has_false_controls_and_none_of_its_neighbours_data():
    rig = sequence_rig(CONTROLS + STATE)
    started(rig, 1, 2)
    rig.send(2, "E", values=(7, 8))
    padding, real = rig.plan()[0].requests
    names = ("START", "END", "READY", "ID", "X", "OLD")
    assert [seen(padding, name) for name in names] == [[0], [0], [False], [0], [0, 0], [0]]
    assert [seen(real, name) for name in names] == [[0], [1], [True], [2], [7, 8], [0]]


def test_direct_waits_for_utilization_or_for_the_delay_since_arrival():
    rule = "direct { max_queue_delay_microseconds: 100000 minimum_slot_utilization: 0.3 }"
    rig = sequence_rig(rule, slots=10)
    assert started(rig, 1, 2) == []
    assert started(rig, 3) == [[1, 2, 3]]
    rig.send(1)
    assert rig.step(0.06) == []
    assert rig.scheduler.next_deadline() == pytest.approx(0.1)
    assert rig.step(0.05) == [[1]]


@pytest.mark.parametrize("rule", ["max_queue_delay_microseconds: 9", "minimum_slot_utilization: 1"])
def test_direct_does_not_wait_with_only_one_of_its_settings(rule):
    assert started(sequence_rig(f"direct {{ {rule} }}"), 1) == [[1]]


def test_another_shape_waits_for_one_execution_however_busy_the_lower_slot_is():
    rig = sequence_rig()
    rig.send(1, "S")
    rig.send(2, "S", values=(1, 2))
    rig.send(1)
    assert [rig.step(), rig.step(), rig.step()] == [[[1]], [[0, 2]], [[1]]]


@pytest.mark.parametrize("strategy", ["direct {}", "oldest {}"])
def test_ragged_inputs_share_a_batch(strategy):
    rig = sequence_rig(strategy, ragged=True)
    rig.send(1, "S")
    rig.send(2, "S", values=(1, 2))
    assert rig.step() == [[1, 2]]


def test_oldest_takes_one_request_a_sequence_in_order_of_readiness():
    rig = sequence_rig("oldest { max_candidate_sequences: 3 }", slots=2)
    for sequence_id, flags in [(1, "S"), (1, ""), (2, "S"), (3, "S"), (4, "S")]:
        rig.send(sequence_id, flags)
    assert [rig.step(), rig.step(), rig.step()] == [[[1, 2]], [[3, 1]], []]
    assert len(rig.scheduler.backlog) == 1


def test_oldest_runs_the_largest_preferred_size_and_waits_with_the_rest():
    rule = "oldest { preferred_batch_size: [2, 3] max_queue_delay_microseconds: 1000 }"
    rig = sequence_rig(rule, slots=8)
    assert started(rig, 1, 2, 3, 4) == [[1, 2, 3]]
    assert rig.step() == []
    assert rig.step(0.001) == [[4]]


def test_oldest_does_not_queue_a_new_sequence_behind_a_pending_end():
    rig = sequence_rig("oldest {}")
    for flags in ("S", "", "E"):
        rig.send(1, flags)
    assert started(rig, 2) == [[1, 2]]


def test_a_plain_model_runs_one_request_on_each_instance():
    rig = Rig("", instances=2)
    for number in (1, 2, 3):
        rig.send(number)
    assert [rig.step(), rig.step()] == [[[1], [2]], [[3]]]


def test_dynamic_batching_counts_rows_and_serves_priority_levels_in_order():
    rig = Rig("dynamic_batching { priority_levels: 2 default_priority_level: 2 }")
    rig.send(1, rows=2)
    rig.send(2, rows=2)
    rig.send(3, priority=1)
    assert [rig.step(), rig.step()] == [[[3, 1]], [[2]]]


def test_dynamic_batching_keeps_its_queue_policy():
    rig = Rig("""dynamic_batching {
        max_queue_delay_microseconds: 1000000
        default_queue_policy { max_queue_size: 2 default_timeout_microseconds: 500 } }""")
    late, cancelled = rig.send(), rig.send()
    with pytest.raises(BackpressureError):
        rig.send()
    rig.cancel(cancelled)
    assert rig.step(0.001) == []
    assert isinstance(rig.failed[late], AdmissionTimeoutError)
    assert isinstance(rig.failed[cancelled], RequestAbortedError)
    assert rig.scheduler.next_deadline() == float("inf")
