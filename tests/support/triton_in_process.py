"""Triton's protocol in a thread of the test's own process, where a test can reach inside."""

from contextlib import contextmanager

from ropeway.server.http.listener import address_of, listen
from ropeway.server.llm.service import generation_service
from ropeway.server.triton.service import ServedEngine, repository_service
from ropeway.tensor_models.settings import RepositorySettings
from tests.support.http_server import serving
from tests.support.repository_server import Endpoints

LANGUAGE_MODEL = "org/fake"


@contextmanager
def kserve(folders=(), engine=None, *, max_idle_s=60, keys=None, tls=None, **settings):
    settings = RepositorySettings(folders, **{"exit_timeout_s": 0} | settings)
    served = engine and ServedEngine(engine, [LANGUAGE_MODEL], max_idle_s)
    with listen("127.0.0.1", 0) as listener:
        address = address_of(listener)
        services = [
            repository_service(settings, listener, None, keys=keys, tls=tls, language_model=served)
        ]
        if engine:
            shared = {
                name: getattr(settings, name) for name in ("state_directory", "exit_timeout_s")
            }
            services.append(generation_service(engine, served.names, **shared))
        with serving(*services, keys=keys) as url, Endpoints(url, address) as server:
            server.engine = engine
            yield server
