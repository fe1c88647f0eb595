"""The flags of `ropeway serve` that say which language models it serves, and how."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from typer import BadParameter

from ropeway.cli import groups
from ropeway.cli.options import parse_template_arguments
from ropeway.core.sampling import SAMPLING_FIELDS
from ropeway.engine.settings import ModelSettings
from ropeway.serving.spec import ModelSpec

KEEP_ALIVE_S = 300.0

Names = Annotated[
    list[str] | None,
    groups.serving(help="The name that clients ask for. Repeat for several.", show_default="MODEL"),
]
SamplingDefaults = Annotated[
    str | None,
    groups.serving(
        metavar="JSON",
        help='Sampling for requests that leave it out, such as {"temperature": 0.2}. It takes '
        "temperature, top_p, top_k, min_p and repetition_penalty.",
        show_default="the model's own",
    ),
]
KeepAlive = Annotated[
    float | None,
    groups.serving(
        help="How long an idle model stays loaded. Less than 0 is until room is needed.",
        show_default=f"{KEEP_ALIVE_S:g}, but a lone MODEL stays",
    ),
]
MaxLoaded = Annotated[
    int | None,
    groups.serving(min=1, help="Most models loaded at once.", show_default="as many as fit"),
]

_SETTINGS = {declared.name for declared in ModelSettings.declarations()}
KEYS_OF_A_MODEL = _SETTINGS - {"state_dir", "state_dir_size"} | {
    "model",
    "served_model_name",
    "default_chat_template_kwargs",
    "override_generation_config",
    "keep_alive_secs",
}


def read_models(
    named: Sequence[str], tables: Sequence[Mapping[str, Any]], shared: Mapping[str, Any]
) -> list[ModelSpec]:
    """`shared` has the flags' values, which a model's table in the config file overrides."""
    if shared["served_model_name"] and (len(named) > 1 or (tables and not named)):
        raise BadParameter(
            "--served-model-name is for one MODEL. Name several in their [[models]] tables."
        )
    models = [*({"model": [model]} for model in named), *tables]
    specs = [_read_model({**shared, **own}, is_alone=len(models) == 1) for own in models]
    adapters = Counter(name for spec in specs for name in spec.adapter_names)
    for name, count in adapters.items():
        if count > 1:
            raise BadParameter(
                f"Several models have the adapter {name!r}. Put it in one [[models]] table."
            )
        if any(name in spec.names for spec in specs):
            raise BadParameter(f"A model and an adapter are both named {name!r}.")
    if shared["lora"] and not models:
        raise BadParameter("--lora needs the MODEL that it adapts.")
    for name, count in Counter(name for spec in specs for name in set(spec.names)).items():
        if not name:
            raise BadParameter("A model's name must not be empty.")
        if count > 1:
            raise BadParameter(f"Two models are named {name!r}. Give each a served-model-name.")
    return specs


def read_pattern(shared: Mapping[str, Any]) -> ModelSpec:
    """What the flags say of any model."""
    return _read_model({**shared, "model": [""]}, is_alone=False)


def pulled(pattern: ModelSpec) -> list[ModelSpec]:
    from ropeway.serving.engine_loader import pulled_specs

    return pulled_specs(pattern)


def _read_model(values: Mapping[str, Any], *, is_alone: bool) -> ModelSpec:
    [model], keep_alive_s = values["model"], values["keep_alive_secs"]
    options = {name: getattr(v, "value", v) for name, v in values.items() if name in _SETTINGS}
    try:
        settings = ModelSettings(model, **options)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    if keep_alive_s is None:
        keep_alive_s = None if is_alone else KEEP_ALIVE_S
    elif not keep_alive_s >= 0:
        keep_alive_s = math.inf
    return ModelSpec(
        settings,
        list(values["served_model_name"] or [model]),
        parse_template_arguments(values["default_chat_template_kwargs"]),
        parse_sampling(values["override_generation_config"]),
        keep_alive_s,
    )


def parse_sampling(text: str | None) -> dict[str, float]:
    try:
        sampling = json.loads(text or "{}")
    except ValueError:
        sampling = None
    known = {name: field for name, field in SAMPLING_FIELDS.items() if field.in_checkpoint}
    if not (isinstance(sampling, dict) and sampling.keys() <= known.keys()):
        raise BadParameter(
            f"--override-generation-config must be a JSON object of some of {', '.join(known)}."
        )
    for name, value in sampling.items():
        if not known[name].range.holds(value):
            words = known[name].range.words
            raise BadParameter(f"In --override-generation-config, {name} must be {words}.")
    return sampling
