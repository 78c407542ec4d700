"""The protocol's protobuf messages, as far as they are used.

They are in a pool of their own: `tritonclient` puts the same names in the default one, which would
refuse whichever came second. A map is a list of entries on the wire, and so it is here.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_PACKAGE = "inference"
_NAMED = "1 name string, 2 version string"
_TENSOR = "1 name string, 2 datatype string, 3 shape int64*"
_INFERENCE = "1 model_name string, 2 model_version string, 3 id string, 4 parameters Entry*"
# Each field is its number, name and type. A star repeats it.
_MESSAGES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "1 live bool",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "1 ready bool",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": f"{_NAMED}, 3 extensions string*",
    "ModelReadyRequest": _NAMED,
    "ModelReadyResponse": "1 ready bool",
    "ModelMetadataRequest": _NAMED,
    "ModelMetadataResponse": "1 name string, 2 versions string*, 3 platform string, "
    "4 inputs Tensor*, 5 outputs Tensor*",
    "ModelConfigRequest": _NAMED,
    "ModelConfigResponse": "1 config Config",
    "Config": "1 name string, 2 platform string, 4 max_batch_size int32, 5 input ConfigInput*, "
    "6 output ConfigOutput*, 17 backend string",
    "ConfigInput": "1 name string, 2 data_type int32, 4 dims int64*, 8 optional bool",
    "ConfigOutput": "1 name string, 2 data_type int32, 3 dims int64*",
    "RepositoryIndexRequest": "2 ready bool",
    "RepositoryIndexResponse": "1 models Indexed*",
    "Indexed": f"{_NAMED}, 3 state string",
    "ModelStatisticsRequest": _NAMED,
    "ModelStatisticsResponse": "1 model_stats Statistics*",
    "Statistics": f"{_NAMED}, 3 last_inference uint64, 4 inference_count uint64, "
    "5 execution_count uint64, 6 inference_stats Durations, 7 batch_stats BatchDurations*",
    "Durations": "1 success Duration, 2 fail Duration, 3 queue Duration, "
    "4 compute_input Duration, 5 compute_infer Duration, 6 compute_output Duration",
    "BatchDurations": "1 batch_size uint64, 2 compute_input Duration, 3 compute_infer Duration, "
    "4 compute_output Duration",
    "Duration": "1 count uint64, 2 ns uint64",
    "ModelInferRequest": f"{_INFERENCE}, 5 inputs Tensor*, 6 outputs Wanted*, 7 raw_inputs bytes*",
    "ModelInferResponse": f"{_INFERENCE}, 5 outputs Tensor*, 6 raw_outputs bytes*",
    "ModelStreamInferResponse": "1 error_message string, 2 infer_response ModelInferResponse",
    "Tensor": f"{_TENSOR}, 5 contents Contents",
    "Wanted": "1 name string",
    "Contents": "1 bools bool*, 2 ints int32*, 3 longs int64*, 4 uints uint32*, 5 ulongs uint64*, "
    "6 floats float*, 7 doubles double*, 8 strings bytes*",
    "Entry": "1 key string, 2 value Parameter",
    "Parameter": "1 truth bool, 2 integer int64, 3 text string, 4 real double, 5 natural uint64",
}
DATA_TYPES = {"TYPE_BOOL": 1, "TYPE_INT32": 8, "TYPE_FP32": 11, "TYPE_STRING": 13}


@cache
def _pool() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="kserve.proto", package=_PACKAGE, syntax="proto3"
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, filter(None, fields.split(","))):
            label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            added = message.field.add(name=field_name, number=int(number), label=label)
            if (kind := kind.rstrip("*")) in _MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
            if name == "Parameter":  # so that a 0 or a false is told from nothing
                added.oneof_index = 0
        if name == "Parameter":
            message.oneof_decl.add(name="choice")
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"{_PACKAGE}.{name}"))
