import os

import triton_python_backend_utils as pb_utils

REFUSED, FATAL = 13, 666


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x, total = (tensor.as_numpy() for tensor in request.inputs())
        if x == FATAL:
            os._exit(1)
        total += x
        error = pb_utils.TritonError("unlucky", pb_utils.TritonError.INVALID_ARG)
        outputs = [pb_utils.Tensor(name, total) for name in ("SUM", "NEW")]
        return pb_utils.InferenceResponse(outputs, error if x == REFUSED else None)
