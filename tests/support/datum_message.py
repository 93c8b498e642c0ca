"""Caffe's messages as protobuf itself reads and writes them: the reference for our parser."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

# message: {number: "label type name"}
_MESSAGES = {
    "Datum": {
        1: "optional int32 channels",
        2: "optional int32 height",
        3: "optional int32 width",
        4: "optional bytes data",
        5: "optional int32 label",
        6: "repeated float float_data",
        7: "optional bool encoded",
    },
    "BlobShape": {1: "packed int64 dim"},
    "BlobProto": {
        1: "optional int32 num",
        2: "optional int32 channels",
        3: "optional int32 height",
        4: "optional int32 width",
        5: "packed float data",
        6: "packed float diff",
        7: "optional BlobShape shape",
        8: "packed double double_data",
        9: "packed double double_diff",
    },
}


def _build_field(number, declaration):
    label, type_name, name = declaration.split()
    field = _Field(name=name, number=number)
    field.label = _Field.LABEL_OPTIONAL if label == "optional" else _Field.LABEL_REPEATED
    if label == "packed":
        field.options.packed = True
    if type_name in _MESSAGES:
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".caffe.{type_name}"
    else:
        field.type = _Field.Type.Value(f"TYPE_{type_name.upper()}")
    return field


def _build_message_class(name):
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe", syntax="proto2")
    for message, fields in _MESSAGES.items():
        file.message_type.add(name=message, field=[_build_field(*item) for item in fields.items()])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"caffe.{name}"))


BlobProto = _build_message_class("BlobProto")
Datum = _build_message_class("Datum")
