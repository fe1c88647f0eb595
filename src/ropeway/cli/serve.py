"""`ropeway serve`."""

import logging
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context

from ropeway.cli import access, config_file, groups, models, options, repository
from ropeway.cluster.scale import Scale
from ropeway.core.errors import RopewayError
from ropeway.server.settings import ServerSettings
from ropeway.server.startup import run_server
from ropeway.tensor_models.settings import RepositorySettings

_NOTHING_TO_SERVE = """No model was named, and none has been pulled. Try one of:

  ropeway serve HuggingFaceTB/SmolLM2-360M-Instruct   downloads that model, and serves it
  ropeway pull MODEL                                  adds one to what `ropeway serve` serves
  ropeway serve --model-repository FOLDER             serves tensor models"""


@options.expand_flags
def serve(
    context: Context,
    model: Annotated[
        list[str] | None,
        Argument(metavar="MODEL", help=f"{options.MODEL_HELP} With none, all that are pulled."),
    ] = None,
    config: config_file.ConfigFile = None,
    log_level: options.LogLevel = options.Level.INFO,
    log_file: repository.LogFile = None,
    host: Annotated[
        str,
        groups.network(
            "--host",
            "--http-address",
            help="The address to listen on. Beyond loopback, it needs a key or --no-api-key.",
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int,
        groups.network(
            "--port",
            "--http-port",
            min=0,
            max=65535,
            help="The port for HTTP. 0 takes any that is free.",
        ),
    ] = 8000,
    api_key: access.Keys = None,
    api_key_file: access.KeyFile = None,
    no_api_key: access.NoKey = False,
    ssl_certfile: access.Certificate = None,
    ssl_keyfile: access.PrivateKey = None,
    ssl_ca_certs: access.ClientAuthorities = None,
    allowed_origin: access.Origins = None,
    allowed_host: access.Hosts = None,
    served_model_name: models.Names = None,
    default_chat_template_kwargs: options.TemplateArguments = None,
    override_generation_config: models.SamplingDefaults = None,
    keep_alive_secs: models.KeepAlive = None,
    max_loaded_models: models.MaxLoaded = None,
    *,
    flags: options.ModelFlags,
    max_sequence_idle_ms: repository.SequenceIdle = 600_000,
    model_repository: repository.Folders = None,
    state: repository.States = None,
    constant_input: repository.Constants = None,
    grpc_port: repository.GrpcPort = None,
    grpc_address: repository.GrpcAddress = None,
    allow_grpc: repository.AllowGrpc = "true",
    grpc_infer_response_compression_level: repository.GrpcCompression = repository.Compression.NONE,
    allow_client_shm: repository.AllowClientShm = "false",
    metrics_port: repository.MetricsPort = None,
    metrics_address: repository.MetricsAddress = None,
    model_control_mode: repository.Control = repository.ControlMode.NONE,
    load_model: repository.StartupModels = None,
    exit_on_error: repository.ExitOnError = "true",
    exit_timeout_secs: repository.ExitTimeout = 30,
    replicas: Annotated[
        int | None,
        groups.replicas(
            min=1,
            show_default="one, without Ray",
            help="Run this many copies on Ray Serve, behind this address.",
        ),
    ] = None,
    max_replicas: Annotated[
        int | None,
        groups.replicas(
            min=1,
            show_default="--replicas",
            help="Let Ray add replicas, up to so many, while requests wait.",
        ),
    ] = None,
    ray_address: Annotated[
        str | None,
        groups.replicas(
            metavar="HOST:PORT|auto",
            help="The Ray cluster, of which this machine is a node.",
            show_default="start one on this machine",
        ),
    ] = None,
) -> None:
    """Serve language models, and .onnx files or a model repository over Triton's protocol."""
    if log_file:
        repository.log_to(log_file)
    if load_model and model_control_mode is not repository.ControlMode.EXPLICIT:
        raise BadParameter("--load-model needs --model-control-mode explicit.")
    if flags["state_dir_size"] is not None and flags["state_dir"] is None:
        raise BadParameter("--state-dir-size needs a --state-dir.")
    shared = flags | {
        "served_model_name": served_model_name,
        "default_chat_template_kwargs": default_chat_template_kwargs,
        "override_generation_config": override_generation_config,
        "keep_alive_secs": keep_alive_secs,
    }
    # Not through Typer, which would split a path at its spaces.
    named = model or list(filter(None, [os.environ.get("ROPEWAY_MODEL")]))
    max_idle_s = max_sequence_idle_ms / 1000
    files = repository.read_onnx_files(named, state or [], constant_input or [], max_idle_s)
    named = [name for name in named if Path(name).absolute() not in {file.path for file in files}]
    tables = config_file.model_tables(context, models.KEYS_OF_A_MODEL)
    specs, pattern = models.read_models(named, tables, shared), models.read_pattern(shared)
    serves_pulled = not (specs or model_repository or files)
    if serves_pulled and not (specs := models.pulled(pattern)):
        raise BadParameter(_NOTHING_TO_SERVE)
    if grpc_port is None and (model_repository or files):
        grpc_port = repository.GRPC_PORT
    if allow_grpc == "false":
        grpc_port = None
    settings = ServerSettings(
        models=specs,
        pulled_like=pattern if serves_pulled else None,
        max_loaded_models=max_loaded_models,
        max_sequence_idle_s=max_idle_s,
        repository=RepositorySettings(
            model_repository or (),
            files=files,
            explicit_control=model_control_mode is repository.ControlMode.EXPLICIT,
            startup_models=load_model or (),
            exit_on_error=exit_on_error == "true",
            exit_timeout_s=exit_timeout_secs,
            max_backlog=pattern.settings.max_queue_size,
            aging_s=pattern.settings.priority_aging_ms / 1000,
        ),
        state_dir=flags["state_dir"],
        state_dir_size=flags["state_dir_size"],
        http_address=(host, port),
        grpc_address=None if grpc_port is None else (grpc_address or host, grpc_port),
        allow_client_shm=allow_client_shm == "true",
        grpc_compression_level=grpc_infer_response_compression_level.zlib_level,
        metrics_address=None if metrics_port is None else (metrics_address or host, metrics_port),
        keys=access.read_keys(api_key, api_key_file),
        tls=access.read_tls(ssl_certfile, ssl_keyfile, ssl_ca_certs),
        allowed_origins=access.read_origins(allowed_origin),
        allowed_hosts=access.read_hosts(allowed_host),
        no_api_key=no_api_key,
        log_level=logging.getLevelNamesMapping()[log_level.upper()],
    )
    start = context.obj or _launch  # Ray Serve's application builder brings its own.
    start(settings, _read_scale(replicas, max_replicas, ray_address))


def _read_scale(replicas: int | None, most: int | None, ray_address: str | None) -> Scale | None:
    if not (replicas or most or ray_address):
        return None
    replicas = replicas or 1
    if most and most < replicas:
        raise BadParameter("--max-replicas must be at least --replicas.")
    if ray_address and "://" in ray_address:
        raise BadParameter("--ray-address must be HOST:PORT or auto. Ray Client cannot stream.")
    return Scale(replicas, most or replicas, ray_address)


def _launch(settings: ServerSettings, scale: Scale | None) -> None:
    if scale is None:
        run_server(settings)
        return
    if not find_spec("ray"):
        raise RopewayError("Replicas need Ray. Install it with: pip install 'ropeway[cluster]'")
    from ropeway.cluster.driver import run_cluster

    run_cluster(settings, scale)
