"""Triton's JSON bodies, for `/openapi.json` alone. The routes read them by hand, for speed."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

_Value = bool | int | float | str


class Parameters(BaseModel):
    """How a request is batched. Other parameters go to the model."""

    model_config = ConfigDict(extra="allow")

    sequence_id: int | str = 0
    """The sequence that it belongs to. 0 is none."""
    sequence_start: bool = False
    """Starts the sequence, with fresh state."""
    sequence_end: bool = False
    """Ends the sequence."""
    priority: int = 0
    """1 is critical, 2 high, 3 or 0 normal, and more is background."""
    timeout: int = 0
    """The longest wait in the queue, in microseconds. 0 is no limit of its own."""
    binary_data_output: bool = False
    """Sends the outputs as bytes, after the JSON."""


class Output(BaseModel):
    name: str
    """As in the model's configuration."""
    parameters: dict[str, _Value] = Field(default_factory=dict)
    """`binary_data`, `classification`, or the `shared_memory_*` that say where to write it."""


class Input(BaseModel):
    name: str
    """As in the model's configuration."""
    datatype: str
    """Such as FP32, INT64 or BYTES."""
    shape: list[int]
    """The size of each axis, with the batch's first if the model has one."""
    data: list[Any] = Field(default_factory=list)
    """The elements, in row-major order, flat or nested."""
    parameters: dict[str, _Value] = Field(default_factory=dict)
    """In place of `data`: `binary_data_size`, or the `shared_memory_*` that say where it is."""


class InferBody(BaseModel):
    """Binary tensors follow it, if the header Inference-Header-Content-Length gives its length."""

    id: str = ""
    """Comes back in the response."""
    inputs: list[Input]
    """The input tensors."""
    outputs: list[Output] = Field(default_factory=list)
    """The outputs to send. Unset, all of them."""
    parameters: Parameters = Parameters()
    """The request's parameters."""


class FlatBody(Parameters):
    """Each input under its name, such as a language model's `text_input`, and parameters."""

    id: str = ""
    """Comes back in the response."""
    parameters: Parameters = Parameters()
    """Parameters may also stand here."""


class IndexBody(BaseModel):
    ready: bool = False
    """Lists only the models that are ready."""


class ControlBody(BaseModel):
    parameters: dict[str, _Value] = Field(default_factory=dict)
    """To load: `config`, a configuration as JSON text. To unload: `unload_dependents`."""


class RegionBody(BaseModel):
    key: str
    """The name of the POSIX shared memory object."""
    offset: int = 0
    """Where the region starts in it, in bytes."""
    byte_size: int
    """The region's size, in bytes."""
