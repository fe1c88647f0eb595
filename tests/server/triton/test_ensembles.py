import pytest
from tritonclient.utils import InferenceServerException

SLOTS_USED = "ropeway_sequence_slots_used"


def test_more_sequences_than_a_step_has_slots_each_keep_their_order(stream):
    for value, flags in [(50, "S"), (1, ""), (2, "E")]:
        for name in "abcde":
            stream.send("chain", value, name, flags, request_id=name)
    sums = {name: [] for name in "abcde"}
    for _ in range(15):
        result = stream.receive()
        sums[result.get_response().id].append(result.as_numpy("SUM").item())
    assert sums == {name: [100, 100 + 102, 100 + 102 + 106] for name in "abcde"}


@pytest.mark.parametrize(("value", "phrase"), [(13, "unlucky"), (6, "not seven")])
def test_a_failed_end_frees_the_slots_of_the_steps_that_it_never_reached(server, value, phrase):
    server.grpc.infer("chain", 1, "a", "S")
    with pytest.raises(InferenceServerException, match=phrase):
        server.grpc.infer("chain", value, "a", "E")
    assert server.metric(SLOTS_USED, "probe") == server.metric(SLOTS_USED, "total") == 0


def test_a_failed_start_frees_the_slots_of_the_steps_that_it_passed(server):
    with pytest.raises(InferenceServerException, match="not seven"):
        server.grpc.infer("chain", 7, "a", "S")
    assert server.metric(SLOTS_USED, "total") == 0


def test_a_failure_in_mid_sequence_leaves_it_alive(server):
    server.grpc.infer("chain", 1, "a", "S")
    with pytest.raises(InferenceServerException, match="unlucky"):
        server.grpc.infer("chain", 13, "a")
    assert server.grpc.total("chain", 1, "a", "E") == 2 + 4


def test_cancelling_in_one_steps_backlog_frees_the_other_steps(server):
    for name in "ab":
        server.grpc.infer("probe", 1, name, "S")
    with server.stream() as stream:
        stream.send("chain", 1, "c", "S")
        stream.send("chain", 1, "c")
        server.wait_for_metric("ropeway_sequence_backlog", "probe", 1)
        assert server.metric(SLOTS_USED, "total") == 1
    server.wait_for_metric(SLOTS_USED, "total", 0)
    for name in "ab":
        server.grpc.infer("probe", 1, name, "E")


def test_a_decoupled_step_drives_the_next_once_for_each_response(stream):
    stream.send("counting_chain", 6)
    assert stream.values(6, "Y") == [2, 4, 6, 8, 10, 12]


def test_an_output_looser_than_its_declared_shape_reaches_the_client_as_it_is(client):
    assert client.infer("chain", 1, "a", "SE").as_numpy("ENDS").shape == (1,)
