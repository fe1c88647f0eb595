"""Small ONNX models, from the text syntax."""

import onnx


def write_onnx(folder, config, graph, version=1, file_name="model.onnx"):
    (folder / str(version)).mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.pbtxt").write_text(config)
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> {graph}')
    onnx.save(model, folder / str(version) / file_name)
