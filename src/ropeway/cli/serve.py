"""`ropeway serve`."""

from contextlib import ExitStack
from typing import Annotated

from typer import Argument, BadParameter, Option

from ropeway.cli import options, repository
from ropeway.generation.settings import DEFAULT_SPECULATION, EngineOptions, EngineSettings


def serve(
    model: Annotated[str | None, Argument(metavar="[MODEL]", help=options.MODEL_HELP)] = None,
    host: Annotated[
        str, Option("--host", "--http-address", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option("--port", "--http-port", min=0, max=65535, help="0 takes any free port.")
    ] = 8000,
    served_model_name: Annotated[
        list[str] | None,
        Option(help="The name that clients ask for. Repeat for several.", show_default="MODEL"),
    ] = None,
    default_chat_template_kwargs: options.TemplateArguments = None,
    dtype: options.Dtype = options.WeightType.BFLOAT16,
    quantize: options.Quantize = None,
    speculate: options.Speculate = DEFAULT_SPECULATION,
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
    max_speculative_concurrency: Annotated[
        int | None,
        Option(
            help="With more speculative requests than this in a tick, it guesses for none.",
            min=1,
            show_default="all",
        ),
    ] = None,
    model_repository: repository.Folders = None,
    grpc_port: repository.GrpcPort = 8001,
    grpc_address: repository.GrpcAddress = None,
    allow_grpc: repository.AllowGrpc = repository.Switch.TRUE,
    metrics_port: repository.MetricsPort = None,
    metrics_address: repository.MetricsAddress = None,
    model_control_mode: repository.Control = repository.ControlMode.NONE,
    load_model: repository.StartupModels = None,
    exit_on_error: repository.ExitOnError = repository.Switch.TRUE,
    exit_timeout_secs: repository.ExitTimeout = 30,
) -> None:
    """Serve a language model over OpenAI's API, a model repository over Triton's, or both."""
    if model is None and not model_repository:
        raise BadParameter("Give a MODEL, a --model-repository, or both.")
    if metrics_port is not None and not model_repository:
        raise BadParameter("--metrics-port needs a --model-repository.")
    if load_model and model_control_mode is not repository.ControlMode.EXPLICIT:
        raise BadParameter("--load-model needs --model-control-mode explicit.")
    template_arguments = options.parse_template_arguments(default_chat_template_kwargs)
    engine_options = EngineOptions(
        max_decode_batch=max_decode_batch,
        prefill_token_budget=prefill_token_budget,
        max_queue_size=max_queue_size,
        admission_timeout_ms=admission_timeout_ms,
        admit_coalesce_ms=admit_coalesce_ms,
        priority_aging_ms=priority_aging_ms,
        prefix_cache=prefix_cache,
        max_speculative_concurrency=max_speculative_concurrency,
    )
    try:
        EngineSettings(max_in_flight, **engine_options)
    except ValueError as error:
        raise BadParameter(str(error)) from None

    from ropeway.server.listener import listen

    with ExitStack() as resources:
        listeners = [resources.enter_context(listen(host, port))]

        from ropeway.server.http_server import HttpServer

        services = []
        if model_repository:
            from ropeway.sequences.repository import RepositorySettings
            from ropeway.server.kserve.service import repository_service

            settings = RepositorySettings(
                model_repository,
                explicit_control=model_control_mode is repository.ControlMode.EXPLICIT,
                startup_models=load_model or (),
                exit_on_error=exit_on_error is repository.Switch.TRUE,
                exit_timeout_s=exit_timeout_secs,
                max_backlog=max_queue_size,
                aging_s=priority_aging_ms / 1000,
            )
            grpc = metrics = None
            if allow_grpc is repository.Switch.TRUE:
                grpc = resources.enter_context(listen(grpc_address or host, grpc_port))
            if metrics_port is not None:
                metrics = resources.enter_context(listen(metrics_address or host, metrics_port))
                listeners.append(metrics)
            services.append(repository_service(settings, grpc, metrics))
        if model is not None:
            from ropeway.generation.engine import InferenceEngine
            from ropeway.server.generation_service import generation_service

            engine = InferenceEngine.from_pretrained(
                model,
                dtype=dtype.value,
                quantize=quantize and quantize.value,
                speculate=speculate,
                threads=threads,
                kv_cache_tokens=kv_cache_tokens,
                max_model_len=max_model_len,
                max_in_flight=max_in_flight,
                **engine_options,
            )
            resources.enter_context(engine)
            services.append(
                generation_service(engine, served_model_name or [model], template_arguments)
            )
        HttpServer(services).run(listeners)
