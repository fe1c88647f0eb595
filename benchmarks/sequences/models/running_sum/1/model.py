"""Keeps each sequence's sum itself, since Triton gives a Python model no implicit state."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.sums = {}

    def execute(self, requests):
        return [self.add(request) for request in requests]

    def add(self, request):
        value, start, end, sequence_id = (
            pb_utils.get_input_tensor_by_name(request, name).as_numpy()
            for name in ("VALUE", "START", "END", "ID")
        )
        key = sequence_id.item()
        total = value + (0 if start.item() else self.sums.pop(key))
        if not end.item():
            self.sums[key] = total
        return pb_utils.InferenceResponse([pb_utils.Tensor("SUM", total)])
