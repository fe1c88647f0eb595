import os

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        total = sum(tensor.as_numpy() for tensor in request.inputs())
        outputs = {"SUM": total, "NEW": total, "PID": np.full_like(total, os.getppid())}
        return pb_utils.InferenceResponse([pb_utils.Tensor(*named) for named in outputs.items()])
