"""Tests that the generated protobuf code matches proto/shard.proto."""

from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

from lorabay.proto import shard_pb2


def without_json_names(messages):
    for message in messages:
        without_json_names(message.nested_type)
        for field in message.field:
            field.ClearField("json_name")


def test_the_stubs_are_current(tmp_path):
    """If not, run `make proto`."""
    directory = Path(__file__).parents[2] / "proto"
    out = tmp_path / "descriptors"
    assert protoc.main(["", f"-I{directory}", f"--descriptor_set_out={out}", "shard.proto"]) == 0
    [written] = FileDescriptorSet.FromString(out.read_bytes()).file
    without_json_names(written.message_type)
    assert FileDescriptorProto.FromString(shard_pb2.DESCRIPTOR.serialized_pb) == written
