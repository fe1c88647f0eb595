import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.add(request) for request in requests]

    def add(self, request):
        x, old = (pb_utils.get_input_tensor_by_name(request, name) for name in ("X", "OLD"))
        total = x.as_numpy() + old.as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, total) for name in ("SUM", "NEW")])
