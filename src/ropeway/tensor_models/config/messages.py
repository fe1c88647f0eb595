"""Triton's protobuf messages, made from the schema that the build takes from `tritonclient`."""

from importlib.resources import files
from types import SimpleNamespace
from typing import Any, TypeAlias

from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from ropeway.core.errors import ModelLoadError

Message: TypeAlias = Any
"""A protobuf message. Their classes are built at run time, so they have no static types."""


def _read_schema() -> SimpleNamespace:
    schema = FileDescriptorSet.FromString((files(__package__) / "triton.binpb").read_bytes())
    # They get a pool of their own, where no other version of tritonclient can collide with them.
    classes = message_factory.GetMessages(schema.file)
    for message_class in classes.values():
        _attach_nested(message_class)
    return SimpleNamespace(**{c.DESCRIPTOR.name: c for c in classes.values()})


def _attach_nested(message_class: Message) -> None:
    for nested in message_class.DESCRIPTOR.nested_types:
        nested_class = message_factory.GetMessageClass(nested)
        setattr(message_class, nested.name, nested_class)
        _attach_nested(nested_class)


protocol = _read_schema()
"""Every message's class, by its name."""

ModelConfig = protocol.ModelConfig
ModelInstanceGroup = protocol.ModelInstanceGroup
ModelSequenceBatching = protocol.ModelSequenceBatching
DataType: Any = EnumTypeWrapper(ModelConfig.DESCRIPTOR.file.enum_types_by_name["DataType"])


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
