import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    async def execute(self, requests):
        (request,) = requests
        assert pb_utils.is_model_ready("doubler")
        assert not pb_utils.is_model_ready("absent")
        call = pb_utils.InferenceRequest(
            model_name="doubler", requested_output_names=["Y"], inputs=request.inputs()
        )
        doubled = await call.async_exec()
        if doubled.has_error():
            raise pb_utils.TritonModelException(doubled.error().message())
        limit = pb_utils.Tensor("X", pb_utils.get_output_tensor_by_name(doubled, "Y").as_numpy())
        call = pb_utils.InferenceRequest(
            model_name="counter", requested_output_names=["N"], inputs=[limit]
        )
        total = sum(t.as_numpy() for r in call.exec(decoupled=True) for t in r.output_tensors())
        return [pb_utils.InferenceResponse([pb_utils.Tensor("SUM", total[0])])]
