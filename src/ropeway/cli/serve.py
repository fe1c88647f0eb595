"""`ropeway serve`."""

from contextlib import ExitStack
from typing import Annotated

from typer import BadParameter, Option

from ropeway.cli import options
from ropeway.generation.settings import EngineOptions, EngineSettings


def serve(
    model: options.Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    served_model_name: Annotated[
        list[str] | None,
        Option(help="The name that clients ask for. Repeat for several.", show_default="MODEL"),
    ] = None,
    dtype: options.Dtype = options.WeightType.BFLOAT16,
    threads: options.Threads = None,
    kv_cache_tokens: options.KvCacheTokens = None,
    max_model_len: options.MaxModelLen = None,
    max_in_flight: Annotated[
        int, Option(help="Most requests running at once.", min=1)
    ] = EngineSettings.max_in_flight,
    max_decode_batch: Annotated[
        int | None, Option(help="Most requests in one decode step.", min=1, show_default="all")
    ] = None,
    prefill_token_budget: Annotated[
        int | None,
        Option(
            help="Most new prompt tokens in one tick. 0 is no cap.",
            min=0,
            show_default="chosen to keep streams flowing",
        ),
    ] = None,
    max_queue_size: Annotated[
        int, Option(help="Most requests waiting. Beyond it, clients get 429.", min=1)
    ] = EngineSettings.max_queue_size,
    admission_timeout_ms: Annotated[
        float, Option(help="Longest wait in the queue before a 503. 0 or less is never.")
    ] = EngineSettings.admission_timeout_ms,
    admit_coalesce_ms: Annotated[
        float, Option(help="After idling, wait this long for a burst to gather. 0 is off.", min=0)
    ] = EngineSettings.admit_coalesce_ms,
    priority_aging_ms: Annotated[
        float, Option(help="The wait that raises a request one class. 0 is off.", min=0)
    ] = EngineSettings.priority_aging_ms,
    prefix_cache: Annotated[
        bool, Option(help="Reuse the KV pages of prompts that begin alike.")
    ] = EngineSettings.prefix_cache,
) -> None:
    """Serve a model over an OpenAI-compatible HTTP API."""
    engine_options = EngineOptions(
        max_decode_batch=max_decode_batch,
        prefill_token_budget=prefill_token_budget,
        max_queue_size=max_queue_size,
        admission_timeout_ms=admission_timeout_ms,
        admit_coalesce_ms=admit_coalesce_ms,
        priority_aging_ms=priority_aging_ms,
        prefix_cache=prefix_cache,
    )
    try:
        EngineSettings(max_in_flight, **engine_options)
    except ValueError as error:
        raise BadParameter(str(error)) from None

    from ropeway.server.listener import listen

    with ExitStack() as resources:
        listeners = [resources.enter_context(listen(host, port))]

        from ropeway.generation.engine import InferenceEngine
        from ropeway.server.generation_service import generation_service
        from ropeway.server.http_server import HttpServer

        engine = InferenceEngine.from_pretrained(
            model,
            dtype=dtype.value,
            threads=threads,
            kv_cache_tokens=kv_cache_tokens,
            max_model_len=max_model_len,
            max_in_flight=max_in_flight,
            **engine_options,
        )
        resources.enter_context(engine)
        services = [generation_service(engine, served_model_name or [model])]
        HttpServer(services).run(listeners)
