"""Triton's own configuration messages, as `tritonclient` ships them."""

from typing import Any, TypeAlias

from tritonclient.grpc import model_config_pb2

from ropeway.core.errors import ModelLoadError

Message: TypeAlias = Any
"""A protobuf message. Their classes are built at run time, so they have no static types."""

DataType = model_config_pb2.DataType
ModelConfig = model_config_pb2.ModelConfig
ModelInstanceGroup = model_config_pb2.ModelInstanceGroup
ModelSequenceBatching = model_config_pb2.ModelSequenceBatching


class ConfigError(ModelLoadError):
    """One field of a configuration is wrong. Whoever read the file adds its name."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}")


def datatype_of(message: Message) -> str:
    """`TYPE_FP32` is `FP32` on the wire, and `TYPE_STRING` is `BYTES`."""
    return str(DataType.Name(message.data_type)).removeprefix("TYPE_").replace("STRING", "BYTES")


def config_datatype(datatype: str) -> int:
    return int(DataType.Value("TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"))


def as_json(message: Message) -> dict[str, Any]:
    """Triton's JSON form: snake_case keys, defaults filled in, 64-bit values as numbers."""
    present = {field.name for field, _ in message.ListFields()}
    return {
        field.name: _field_as_json(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if field.name in present or not field.has_presence
    }


def _field_as_json(field: Any, value: Any) -> Any:
    if field.message_type and field.message_type.GetOptions().map_entry:
        entry = field.message_type.fields_by_name["value"]
        return {str(key): _value_as_json(entry, value[key]) for key in sorted(value)}
    if field.is_repeated:
        return [_value_as_json(field, item) for item in value]
    return _value_as_json(field, value)


def _value_as_json(field: Any, value: Any) -> Any:
    if field.message_type:
        return as_json(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value
