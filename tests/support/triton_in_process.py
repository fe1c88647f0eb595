"""Triton's protocol in a thread of the test's own process, where a test can reach inside."""

from contextlib import contextmanager

from ropeway.server.access import ApiKeys
from ropeway.server.http.listener import address_of, listen
from ropeway.server.triton.grpc.port import grpc_port
from ropeway.tensor_models.settings import RepositorySettings
from tests.support.http_server import serving
from tests.support.repository_server import Endpoints
from tests.support.services import service_of

LANGUAGE_MODEL = "org/fake"


@contextmanager
def kserve(folders=(), engine=None, *, max_idle_s=60, keys=None, tls=None, **settings):
    settings = RepositorySettings(folders, **{"exit_timeout_s": 0} | settings)
    with listen("127.0.0.1", 0) as listener:
        address = address_of(listener)
        service = service_of(
            engine,
            [LANGUAGE_MODEL],
            state_directory=settings.state_directory,
            grpc=grpc_port(listener, tls),
            repository=settings,
            max_sequence_idle_s=max_idle_s,
            keys=keys,
            tls=tls,
        )
        with serving(service, keys=keys or ApiKeys()) as url, Endpoints(url, address) as server:
            server.engine = engine
            yield server
