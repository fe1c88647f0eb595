import json
import os
import time

import numpy as np
import triton_python_backend_utils as pb_utils
from orders import ANSWER_ERROR, DIE, RAISE, WAIT_FOR_CANCEL


class TritonPythonModel:
    def initialize(self, args):
        assert args["model_instance_kind"] == "GPU"
        config = pb_utils.get_output_config_by_name(json.loads(args["model_config"]), "SUM")
        self.dtype = pb_utils.triton_string_to_numpy(config["data_type"])
        self.sums = {}
        self.ends = []

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x, start, ready, key = (
            pb_utils.get_input_tensor_by_name(request, name).as_numpy().item()
            for name in ("X", "START", "READY", "ID")
        )
        if not ready:
            return pb_utils.InferenceResponse([])
        if x == RAISE:
            raise ZeroDivisionError("as ordered")
        if x == ANSWER_ERROR:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("雨 100% as ordered"))
        if x == DIE:
            os._exit(3)
        while x == WAIT_FOR_CANCEL and not request.is_cancelled():
            time.sleep(0.002)
        self.sums[key] = max(x, 0) + (0 if start else self.sums[key])
        total = pb_utils.Tensor("SUM", np.array([[self.sums[key]]], self.dtype))
        ends = pb_utils.Tensor("ENDS", np.array([json.dumps(self.ends)], object))
        return pb_utils.InferenceResponse([total, ends])

    def on_sequence_end(self, sequence_id, reason):
        self.ends.append([sequence_id, reason])
