"""Our .proto files against what the upstream protocols put on the wire.

The upstream tables are not part of the repository. Their digests are, so any clone notices a change.
"""

import hashlib
import importlib
import pkgutil

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from cnpg_nstance import wire
from tests.harness.paths import ROOT

TABLES = ROOT.parent / "shared" / "wire"
# The package, its table, and the digest of that table.
PROTOCOLS = [("cnpgi.", "cnpg-i.tsv", "5ac4c5be9e6cc928"), ("nstance.", "nstance.tsv", "080f4cae51f4d5e4")]


def type_of(field):
    named = field.message_type or field.enum_type
    return named.full_name if named else FieldDescriptorProto.Type.Name(field.type)[5:].lower()


def field_row(message, field):
    kind, cardinality = type_of(field), "single"
    if field.message_type and field.message_type.GetOptions().map_entry:
        kind, cardinality = ",".join(map(type_of, field.message_type.fields)), "map"
    elif field.is_repeated:
        cardinality = "repeated"
    elif oneof := field.containing_oneof:
        cardinality = "optional" if oneof.name == f"_{field.name}" else f"oneof:{oneof.name}"
    return "field", message.full_name, field.name, str(field.number), kind, cardinality


def type_rows(messages, enums):
    for enum in enums:
        yield from (("enum", enum.full_name, value.name, str(value.number)) for value in enum.values)
    for message in messages:
        if not message.GetOptions().map_entry:
            yield "message", message.full_name
            yield from (field_row(message, field) for field in message.fields)
            yield from type_rows(message.nested_types, message.enum_types)


def our_rows(package):
    for module in pkgutil.iter_modules(wire.__path__):
        if not module.name.endswith("_pb2"):
            continue
        file = importlib.import_module(f"{wire.__name__}.{module.name}").DESCRIPTOR
        if not file.package.startswith(package):
            continue
        yield from type_rows(file.message_types_by_name.values(), file.enum_types_by_name.values())
        for service in file.services_by_name.values():
            for rpc in service.methods:
                assert not rpc.client_streaming
                shape = "server_stream" if rpc.server_streaming else "unary"
                yield (
                    "rpc",
                    service.full_name,
                    rpc.name,
                    rpc.input_type.full_name,
                    rpc.output_type.full_name,
                    shape,
                )


@pytest.mark.parametrize(("package", "table", "digest"), PROTOCOLS)
def test_the_protocol_is_upstreams(package, table, digest):
    rows = sorted("\t".join(row) for row in set(our_rows(package)))
    if (TABLES / table).exists():  # then a failure names the row
        assert set(rows) == set((TABLES / table).read_text().splitlines())
    assert hashlib.sha256("\n".join(rows).encode()).hexdigest()[:16] == digest, (
        "proto/ changed on the wire. Check it against upstream's .proto files, then update the digest."
    )
