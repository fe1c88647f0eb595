from pathlib import Path

from tests.support.loopback_only import is_isolated, unroutable_count
from tests.support.repository_server import repository_server


def test_the_ray_that_the_command_starts_contacts_nothing():
    assert is_isolated()
    with repository_server(Path(__file__).parents[1] / "models", "--replicas=1") as server:
        assert server.grpc.total("whereabouts", 2, 1, "SE") == 2
    assert (server.process.returncode, unroutable_count()) == (0, 0)
