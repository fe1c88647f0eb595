"""The groups of flags in `--help`. Each stands in for Typer's `Option`."""

from functools import partial

from typer import Option

network = partial(Option, rich_help_panel="Listening")
access = partial(Option, rich_help_panel="Access")
serving = partial(Option, rich_help_panel="Serving models")
sampling = partial(Option, rich_help_panel="The answer")
loading = partial(Option, rich_help_panel="Loading a model")
scheduling = partial(Option, rich_help_panel="Scheduling")
state = partial(Option, rich_help_panel="State that lasts")
tensors = partial(Option, rich_help_panel="Tensor models and Triton's protocol")
replicas = partial(Option, rich_help_panel="Replicas")
