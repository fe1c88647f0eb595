import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            limit, count = (tensor.as_numpy() for tensor in request.inputs())
            sender = request.get_response_sender()
            if count < limit:
                outputs = [pb_utils.Tensor(name, count + 1) for name in ("N", "NEW")]
                sender.send(pb_utils.InferenceResponse(outputs))
                request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
            else:
                sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
