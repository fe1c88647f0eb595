"""Has no config.pbtxt. Returns each input, one for each data type, through DLPack if it can."""

import triton_python_backend_utils as pb_utils


def copied(tensor):
    name = f"{tensor.name()}_OUT"
    if tensor.name() == "TYPE_STRING":
        return pb_utils.Tensor(name, tensor.as_numpy())
    return pb_utils.Tensor.from_dlpack(name, tensor.to_dlpack())


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        for name in pb_utils.TRITON_STRING_TO_NUMPY:
            config.add_input({"name": name, "data_type": name, "dims": [-1], "optional": True})
            config.add_output({"name": f"{name}_OUT", "data_type": name, "dims": [-1]})
        return config

    def execute(self, requests):
        return [
            pb_utils.InferenceResponse([*map(copied, r.inputs())], parameters=r.parameters())
            for r in requests
        ]
