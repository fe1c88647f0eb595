"""Reads how an embedder or a reranker wants its texts: their prompts, case and pooling."""

import logging

from ropeway.compute.program import Attention, Embed, Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.checkpoint.sentence_transformers import (
    MODULES_FILE,
    SETTINGS_FILE,
    Modules,
    is_classifier,
    read_modules,
    read_settings,
    read_transformer_settings,
)
from ropeway.models.language_model import Pooler

_log = logging.getLogger(__name__)


def read_pooler(checkpoint: Checkpoint, program: Program) -> Pooler:
    reranks = is_classifier(checkpoint.config)
    if not (reranks or checkpoint.has_modules):
        _log.warning("%s has no %s, so its tokens' mean is taken", checkpoint.path, MODULES_FILE)
    modules = Modules() if reranks else read_modules(checkpoint.path)
    settings = read_settings(checkpoint.path / SETTINGS_FILE)
    prompts = {name: text or "" for name, text in settings.section("prompts").fields.items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise settings.refusal("prompts", "must have a string for each name")
    default_name = settings.fields.get("default_prompt_name")
    if default_name not in [None, *prompts]:
        raise settings.refusal("default_prompt_name", "must be the name of one of the prompts")
    return Pooler(
        task="reranking" if reranks else "embedding",
        width=program.ops[-1].output.width,
        normalizes=modules.normalizes,
        prompts=prompts,
        default_prompt_name=default_name,
        pools_prompt=modules.pools_prompt,
        pools_last_token=modules.pooling == "lasttoken",
        lowercases=read_transformer_settings(checkpoint.path).flag("do_lower_case", False),
        is_causal=all(op.is_causal for op in program.ops if isinstance(op, Attention)),
        has_token_types=any(
            isinstance(op, Embed) and op.by_type and op.table.output_width > 1 for op in program.ops
        ),
    )
