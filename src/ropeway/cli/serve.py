"""`ropeway serve`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Option

from ropeway.cli import access, cluster, options, repository
from ropeway.engine.settings import DEFAULT_SPECULATION, EngineSettings
from ropeway.server.settings import ModelSettings, ServerSettings
from ropeway.tensor_models.settings import RepositorySettings


def serve(
    context: Context,
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", envvar="ROPEWAY_MODEL", help=options.MODEL_HELP)
    ] = None,
    host: Annotated[
        str, Option("--host", "--http-address", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option("--port", "--http-port", min=0, max=65535, help="0 takes any free port.")
    ] = 8000,
    api_key: access.Keys = None,
    api_key_file: access.KeyFile = None,
    no_api_key: access.NoKey = False,
    ssl_certfile: access.Certificate = None,
    ssl_keyfile: access.PrivateKey = None,
    ssl_ca_certs: access.ClientAuthorities = None,
    allowed_origin: access.Origins = None,
    allowed_host: access.Hosts = None,
    state_dir: Annotated[
        Path | None,
        Option(help="Keep cached prompts, stored responses and sequences here, over restarts."),
    ] = None,
    state_dir_size: Annotated[
        int | None,
        Option(
            parser=options.parse_size,
            metavar="SIZE",
            help="The most that it may hold.",
            show_default="10GiB",
        ),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        Option(help="The name that clients ask for. Repeat for several.", show_default="MODEL"),
    ] = None,
    default_chat_template_kwargs: options.TemplateArguments = None,
    device: options.Device = options.DeviceKind.AUTO,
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
    step_timeout_ms: Annotated[
        float, Option(help="A step that runs longer is stuck, and fails health. 0 is never.", min=0)
    ] = EngineSettings.step_timeout_ms,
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
    max_sequence_idle_ms: repository.SequenceIdle = 600_000,
    model_repository: repository.Folders = None,
    grpc_port: repository.GrpcPort = None,
    grpc_address: repository.GrpcAddress = None,
    allow_grpc: repository.AllowGrpc = repository.Switch.TRUE,
    metrics_port: repository.MetricsPort = None,
    metrics_address: repository.MetricsAddress = None,
    model_control_mode: repository.Control = repository.ControlMode.NONE,
    load_model: repository.StartupModels = None,
    exit_on_error: repository.ExitOnError = repository.Switch.TRUE,
    exit_timeout_secs: repository.ExitTimeout = 30,
    replicas: cluster.Replicas = None,
    max_replicas: cluster.MaxReplicas = None,
    ray_address: cluster.RayAddress = None,
) -> None:
    """Serve a language model over OpenAI's API, a model repository over Triton's, or both."""
    if model is None and not model_repository:
        raise BadParameter("Give a MODEL, a --model-repository, or both.")
    if load_model and model_control_mode is not repository.ControlMode.EXPLICIT:
        raise BadParameter("--load-model needs --model-control-mode explicit.")
    if state_dir_size is not None and state_dir is None:
        raise BadParameter("--state-dir-size needs a --state-dir.")
    try:
        engine = EngineSettings(
            max_in_flight=max_in_flight,
            max_decode_batch=max_decode_batch,
            prefill_token_budget=prefill_token_budget,
            max_queue_size=max_queue_size,
            admission_timeout_ms=admission_timeout_ms,
            admit_coalesce_ms=admit_coalesce_ms,
            priority_aging_ms=priority_aging_ms,
            step_timeout_ms=step_timeout_ms,
            prefix_cache=prefix_cache,
            max_speculative_concurrency=max_speculative_concurrency,
        )
    except ValueError as error:
        raise BadParameter(str(error)) from None
    language_model = None
    if model is not None:
        language_model = ModelSettings(
            model,
            device=device.value,
            dtype=dtype.value,
            quantize=quantize and quantize.value,
            speculate=speculate,
            threads=threads,
            kv_cache_tokens=kv_cache_tokens,
            max_model_len=max_model_len,
            engine=engine,
        )
    if grpc_port is None and model_repository:
        grpc_port = repository.GRPC_PORT
    if allow_grpc is repository.Switch.FALSE:
        grpc_port = None
    settings = ServerSettings(
        language_model=language_model,
        model_names=served_model_name or (),
        template_arguments=options.parse_template_arguments(default_chat_template_kwargs),
        max_sequence_idle_s=max_sequence_idle_ms / 1000,
        repository=RepositorySettings(
            model_repository or (),
            explicit_control=model_control_mode is repository.ControlMode.EXPLICIT,
            startup_models=load_model or (),
            exit_on_error=exit_on_error is repository.Switch.TRUE,
            exit_timeout_s=exit_timeout_secs,
            max_backlog=max_queue_size,
            aging_s=priority_aging_ms / 1000,
        ),
        state_dir=state_dir,
        state_dir_size=state_dir_size,
        http_address=(host, port),
        grpc_address=None if grpc_port is None else (grpc_address or host, grpc_port),
        metrics_address=None if metrics_port is None else (metrics_address or host, metrics_port),
        keys=access.read_keys(api_key, api_key_file),
        tls=access.read_tls(ssl_certfile, ssl_keyfile, ssl_ca_certs),
        allowed_origins=access.read_origins(allowed_origin),
        allowed_hosts=access.read_hosts(allowed_host),
        no_api_key=no_api_key,
    )
    launch = context.obj or cluster.launch  # Ray Serve's application builder brings its own.
    launch(settings, cluster.read_scale(replicas, max_replicas, ray_address))
