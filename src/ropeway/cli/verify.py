"""`ropeway verify`."""

import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, echo

from ropeway.cli import models, options
from ropeway.core.errors import InvalidRequestError, RopewayError

if TYPE_CHECKING:
    from ropeway.verify.records import RecordFiles
    from ropeway.verify.verifier import Outcome, Verifier

# 1 is any error, and 2 a bad command line.
_DIFFERENT_STATUS, _UNDECIDED_STATUS = 3, 4


@options.expand_flags
def verify(
    model: options.Model,
    requests_path: Annotated[
        Path,
        Argument(metavar="FILE", exists=True, help="A batch's input, or requests with answers."),
    ],
    answers_path: Annotated[
        Path | None, Argument(metavar="[ANSWERS]", exists=True, help="The batch's output.")
    ] = None,
    *,
    flags: options.LoadFlags,
    default_chat_template_kwargs: options.TemplateArguments = None,
    override_generation_config: models.SamplingDefaults = None,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Check that a model gave recorded answers.

    Exits with 3 if one differs, or else with 4 if it can't tell for one.
    """
    for path in (requests_path, answers_path):
        if path and not path.is_file():
            raise BadParameter(f"{path} must be a regular file, since it is read twice.")
    template_arguments = options.parse_template_arguments(default_chat_template_kwargs)
    sampling = models.parse_sampling(override_generation_config)

    from ropeway.engine.engine import InferenceEngine
    from ropeway.models.loading.loader import load_executor
    from ropeway.serving.served_model import ServedModel
    from ropeway.verify.records import RecordFiles
    from ropeway.verify.replay import Replayer
    from ropeway.verify.verifier import Verifier

    try:
        files = RecordFiles(requests_path, answers_path)
    except OSError as error:
        raise RopewayError(f"{error.filename}: {error.strerror}.") from None
    with (
        closing(load_executor(model, None, **flags | {"speculate": "off"})) as executor,
        InferenceEngine(executor, speculate="off") as engine,
    ):
        engine.pipeline.model = engine.pipeline.model.with_sampling_defaults(sampling)
        served = ServedModel(model, engine.pipeline, engine.backend, template_arguments)
        started_s = time.perf_counter()
        counts = _check(files, Verifier(served, Replayer(executor)))
    missing_count = counts["failed"] + max(0, files.request_count - files.answer_count)
    missing = f", {missing_count} with no answer" if missing_count else ""
    echo(
        f"{counts['verified']} verified, {counts['different']} different, {counts['undecided']} "
        f"can't tell{missing}, in {time.perf_counter() - started_s:.1f} s."
    )
    if counts["different"]:
        raise Exit(_DIFFERENT_STATUS)
    if counts["undecided"] or not counts["verified"]:
        raise Exit(_UNDECIDED_STATUS)


def _check(files: "RecordFiles", verifier: "Verifier") -> "Counter[Outcome]":
    """Prints each answer that differs, and the first for each reason why it can't tell."""
    from rich.console import Console
    from rich.progress import track

    from ropeway.verify.records import custom_id_of
    from ropeway.verify.verifier import Verdict

    counts: Counter[Outcome] = Counter()
    doubts = set()
    console = Console(stderr=True)
    is_hidden = not (console.is_terminal and sys.stdout.isatty())  # The bar takes over stdout.
    for line in track(
        files.lines(),
        "Verifying",
        files.answer_count,
        console=console,
        transient=True,
        disable=is_hidden,
    ):
        try:
            outcome, reason = verifier.verify(files.record_of(line))
        except InvalidRequestError as error:
            outcome, reason = Verdict("undecided", str(error))
        counts[outcome] += 1
        if outcome == "different" or (outcome == "undecided" and reason not in doubts):
            name = f" ({custom_id!r:.80})" if (custom_id := custom_id_of(line)) else ""
            if outcome == "undecided":
                doubts.add(reason)
                reason = f"can't tell. {reason}"
            print(f"Line {line.number}{name}: {reason}", flush=True)
    return counts
