import re
from pathlib import Path

from lorabay.proto import shard_pb2


def test_the_stubs_are_current():
    """If not, run `make proto`."""
    text = (Path(__file__).parents[2] / "proto" / "shard.proto").read_text()
    written = re.findall(r"^ +(?:[\w<>,]+ )+(\w+) = (\d+);", text, re.MULTILINE)
    messages = shard_pb2.DESCRIPTOR.message_types_by_name.values()
    generated = [
        (field.name, str(field.number)) for message in messages for field in message.fields
    ]
    assert sorted(written) == sorted(generated)
