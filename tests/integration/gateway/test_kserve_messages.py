"""Berth's protobuf messages, against the definitions in `tritonclient`."""

import subprocess
import sys

import pytest
from tritonclient.grpc import model_config_pb2, service_pb2

from berth.gateway.frontends.kserve.messages import DATA_TYPE_NUMBERS, get_message_class

METHODS = [
    *("ServerLive", "ServerReady", "ServerMetadata", "RepositoryIndex", "ModelReady"),
    *("ModelMetadata", "ModelConfig", "ModelStatistics", "ModelInfer", "ModelStreamInfer"),
]


def assert_fields_match(ours, theirs):
    for field in ours.fields:
        expected = theirs.fields_by_name[field.name]
        # An enum is an int32 on the wire.
        expected_type = field.TYPE_INT32 if expected.enum_type else expected.type
        assert (field.number, field.type) == (expected.number, expected_type), field.full_name
        assert field.is_repeated == expected.is_repeated, field.full_name
        assert field.has_presence == expected.has_presence, field.full_name
        if field.message_type:
            assert_fields_match(field.message_type, expected.message_type)


@pytest.mark.parametrize("name", METHODS)
def test_every_field_has_tritons_name_number_and_type(name):
    method = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name[name]
    for theirs in (method.input_type, method.output_type):
        assert_fields_match(get_message_class(theirs.name).DESCRIPTOR, theirs)


def test_data_types_have_tritons_numbers():
    assert DATA_TYPE_NUMBERS.items() <= dict(model_config_pb2.DataType.items()).items()


@pytest.mark.parametrize("order", [1, -1])
def test_berth_and_tritonclient_can_be_imported_in_either_order(order):
    ours = f"import {get_message_class.__module__} as m; m.get_message_class('ModelInferRequest')()"
    script = "; ".join([ours, "import tritonclient.grpc"][::order])
    subprocess.run([sys.executable, "-c", script], check=True)
