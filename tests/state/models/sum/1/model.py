import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        totals = [sum(tensor.as_numpy() for tensor in request.inputs()) for request in requests]
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor(name, total) for name in ("SUM", "NEW")])
            for total in totals
        ]
