"""`ropeway batch`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, echo

from ropeway.cli import options
from ropeway.core.errors import RopewayError


@options.expand_flags
def batch(
    model: options.Model,
    input_path: Annotated[
        Path, Argument(metavar="IN.jsonl", exists=True, help="One request on each line.")
    ],
    output_path: Annotated[
        Path, Argument(metavar="OUT.jsonl", help="Results. If it exists, the run resumes.")
    ],
    *,
    flags: options.BatchFlags,
    default_chat_template_kwargs: options.TemplateArguments = None,
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Run a file of requests in OpenAI's batch format."""
    for path in (input_path, output_path):
        if path.exists() and not path.is_file():
            raise BadParameter(f"{path} must be a regular file, so that a run can resume.")
    template_arguments = options.parse_template_arguments(default_chat_template_kwargs)

    from ropeway.batch.input_file import count_requests, read_lines
    from ropeway.batch.output_file import OutputFile
    from ropeway.batch.runner import run_lines
    from ropeway.engine.bulk import progress_bar
    from ropeway.engine.engine import InferenceEngine
    from ropeway.serving.served_model import ServedModel

    try:
        total = count_requests(input_path)
        with output_path.open("a+b") as file:
            output = OutputFile(file, output_path)
            lines = output.resume(read_lines(input_path), model, flags["lora"] or ())
            earlier_count = output.line_count
            if earlier_count < total:
                with InferenceEngine.from_pretrained(
                    model,
                    **flags,
                    max_queue_size=sys.maxsize,  # The runner bounds what it submits.
                    admission_timeout_ms=0,
                ) as engine:
                    served = ServedModel(model, engine.pipeline, engine.backend, template_arguments)
                    with progress_bar("Running", total, done=earlier_count) as advance:
                        for result in run_lines(served, lines, engine.max_in_flight):
                            output.append(result)
                            advance()
                    output.sync()
    except OSError as error:
        raise RopewayError(f"{error.filename or output_path}: {error.strerror}.") from None
    resumed = f", {earlier_count} from an earlier run" if earlier_count else ""
    echo(f"{output_path}: {total} results, {output.error_count} failed{resumed}.", err=True)
    if output.error_count == total:
        raise RopewayError(
            f"Every request failed. {output.first_error_message} "
            f"Delete {output_path} to run them again."
        )
