"""The request parameters that steer the batcher, which both transports carry."""

import reprlib
from typing import Any

from ropeway.core.errors import InvalidRequestError
from ropeway.tensor_models.request import Request

EMPTY_FINAL_RESPONSE = "triton_enable_empty_final_response"
_UINT64_END = 2**64


def apply_parameters(request: Request, parameters: dict[str, Any], complaint: str) -> None:
    """Move the batcher's parameters onto the request. The rest are left for the model.

    `complaint` is the transport's phrase for a value of the wrong type.
    """
    for name, value in parameters.items():
        kind = type(value)
        is_uint64 = kind is int and 0 <= value < _UINT64_END
        if name == "sequence_id":
            valid, request.sequence_id = is_uint64 or kind is str, value
        elif name == "sequence_start":
            valid, request.start = kind is bool, value
        elif name == "sequence_end":
            valid, request.end = kind is bool, value
        elif name == "priority":
            valid, request.priority = is_uint64, value
        elif name == "timeout":
            valid, request.timeout_us = is_uint64, value
        elif name in ("binary_data_output", EMPTY_FINAL_RESPONSE):
            valid = kind is bool
        elif name.startswith("triton_"):
            raise InvalidRequestError(
                "parameter keys starting with 'triton_' are reserved for Triton usage", name
            )
        else:
            valid, request.parameters[name] = kind in (bool, int, float, str), value
        if not valid:
            shown = reprlib.repr(value)  # It may be huge, or nested deeper than `repr` can go.
            raise InvalidRequestError(f"{complaint} '{name}' parameter: {shown}", name)
