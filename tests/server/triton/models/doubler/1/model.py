import time

import triton_python_backend_utils as pb_utils

SLOW, REFUSED = 50, 7


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request.inputs()[0].as_numpy()) for request in requests]

    def answer(self, x):
        time.sleep(0.05 if SLOW in x else 0)
        error = pb_utils.TritonError("not seven") if REFUSED in x else None
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", 2 * x)], error)
