"""The protobuf messages of the gRPC protocol, with the fields that Berth uses.

They are built from a table, because a `.proto` file would need `protoc` at build time or a compiled
descriptor in the repository. A test compares every field with `tritonclient`'s own definitions.

They live in a private descriptor pool. `tritonclient` registers the same names in the default pool,
which would refuse whichever of the two was imported second.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_PACKAGE = "inference"
_MODEL = "string name = 1; string version = 2;"
_TENSOR = "string name = 1; string datatype = 2; repeated int64 shape = 3;"
_INFERENCE = """string model_name = 1; string model_version = 2; string id = 3;
    repeated ParameterEntry parameters = 4;"""
# Each message's fields, in protobuf's own syntax.
_MESSAGES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "bool live = 1;",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "bool ready = 1;",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": f"{_MODEL} repeated string extensions = 3;",
    "ModelReadyRequest": _MODEL,
    "ModelReadyResponse": "bool ready = 1;",
    "ModelMetadataRequest": _MODEL,
    "ModelMetadataResponse": """string name = 1; repeated string versions = 2; string platform = 3;
        repeated TensorMetadata inputs = 4; repeated TensorMetadata outputs = 5;""",
    "TensorMetadata": _TENSOR,
    "ModelConfigRequest": _MODEL,
    "ModelConfigResponse": "ModelConfig config = 1;",
    "ModelConfig": """string name = 1; string platform = 2; int32 max_batch_size = 4;
        repeated ModelInput input = 5; repeated ModelOutput output = 6; string backend = 17;""",
    "ModelInput": """string name = 1; int32 data_type = 2; repeated int64 dims = 4;
        bool optional = 8;""",
    "ModelOutput": "string name = 1; int32 data_type = 2; repeated int64 dims = 3;",
    "RepositoryIndexRequest": "bool ready = 2;",
    "RepositoryIndexResponse": "repeated ModelIndex models = 1;",
    "ModelIndex": f"{_MODEL} string state = 3;",
    "ModelStatisticsRequest": _MODEL,
    "ModelStatisticsResponse": "repeated ModelStatistics model_stats = 1;",
    "ModelStatistics": f"""{_MODEL} uint64 last_inference = 3; uint64 inference_count = 4;
        uint64 execution_count = 5; InferStatistics inference_stats = 6;
        repeated BatchStatistics batch_stats = 7;""",
    "InferStatistics": """Duration success = 1; Duration fail = 2; Duration queue = 3;
        Duration compute_input = 4; Duration compute_infer = 5; Duration compute_output = 6;""",
    "BatchStatistics": """uint64 batch_size = 1; Duration compute_input = 2;
        Duration compute_infer = 3; Duration compute_output = 4;""",
    "Duration": "uint64 count = 1; uint64 ns = 2;",
    "ModelInferRequest": f"""{_INFERENCE} repeated InferTensor inputs = 5;
        repeated RequestedOutput outputs = 6; repeated bytes raw_input_contents = 7;""",
    "ModelInferResponse": f"""{_INFERENCE} repeated InferTensor outputs = 5;
        repeated bytes raw_output_contents = 6;""",
    "ModelStreamInferResponse": "string error_message = 1; ModelInferResponse infer_response = 2;",
    "InferTensor": f"{_TENSOR} TensorContents contents = 5;",
    "RequestedOutput": "string name = 1;",
    "TensorContents": """repeated bool bool_contents = 1; repeated int32 int_contents = 2;
        repeated int64 int64_contents = 3; repeated uint32 uint_contents = 4;
        repeated uint64 uint64_contents = 5; repeated float fp32_contents = 6;
        repeated double fp64_contents = 7; repeated bytes bytes_contents = 8;""",
    "ParameterEntry": "string key = 1; InferParameter value = 2;",  # a map entry, on the wire
    "InferParameter": """bool bool_param = 1; int64 int64_param = 2; string string_param = 3;
        double double_param = 4; uint64 uint64_param = 5;""",
}
# The values of Triton's `DataType` enum that Berth's models use.
DATA_TYPE_NUMBERS = {"TYPE_BOOL": 1, "TYPE_INT32": 8, "TYPE_FP32": 11, "TYPE_STRING": 13}


def get_message_class(name: str) -> Any:
    descriptor = _build_pool().FindMessageTypeByName(f"{_PACKAGE}.{name}")
    return message_factory.GetMessageClass(descriptor)


@cache
def _build_pool() -> Any:
    proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="kserve", package=_PACKAGE, syntax="proto3")
    for message_name, declarations in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for declaration in declarations.split(";")[:-1]:
            *repeated, type_name, name, _, number = declaration.split()
            label = proto.LABEL_REPEATED if repeated else proto.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if type_name in _MESSAGES:
                field.type, field.type_name = proto.TYPE_MESSAGE, f".{_PACKAGE}.{type_name}"
            else:
                field.type = proto.Type.Value(f"TYPE_{type_name.upper()}")
        if message_name == "InferParameter":  # in a oneof, 0 and false differ from unset
            message.oneof_decl.add(name="parameter_choice")
            for field in message.field:
                field.oneof_index = 0
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
