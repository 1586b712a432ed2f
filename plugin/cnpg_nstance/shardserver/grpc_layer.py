"""gRPC handlers: authenticate, call the service, turn a Refusal into a status."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from cnpg_nstance.shardserver.front import TlsFront
from cnpg_nstance.shardserver.refusal import Refusal
from cnpg_nstance.shardserver.registration import Registrar
from cnpg_nstance.shardserver.service import METHODS, OperatorService, timestamp
from cnpg_nstance.wire import nstance_pb2 as pb


@asynccontextmanager
async def _refusals_as_status(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except Refusal as refusal:
        # A status travels in a header, and gRPC drops headers of several kilobytes.
        await context.abort(grpc.StatusCode[refusal.code], str(refusal)[:1000])


def _serialize(message: Any) -> bytes:
    return bytes(message.SerializeToString())


def operator_handler(
    service: OperatorService, registrar: Registrar, front: TlsFront
) -> grpc.GenericRpcHandler:
    def handler(rpc: str) -> "grpc.RpcMethodHandler[Any, Any]":
        def serve(request: Any, context: Any) -> Any:
            return service.serve(rpc, registrar.authenticate(front.certificate_of(context.peer())), request)

        async def unary(request: Any, context: Any) -> Any:
            async with _refusals_as_status(context):
                return await serve(request, context)

        async def stream(request: Any, context: Any) -> None:
            async with _refusals_as_status(context), aclosing(serve(request, context)) as events:
                async for event in events:
                    await context.write(event)

        parse = GetMessageClass(METHODS[rpc].input_type).FromString
        if METHODS[rpc].server_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, parse, _serialize)
        return grpc.unary_unary_rpc_method_handler(unary, parse, _serialize)

    return grpc.method_handlers_generic_handler(
        "nstance.v1.OperatorService", {rpc: handler(rpc) for rpc in METHODS}
    )


def registration_handler(registrar: Registrar) -> grpc.GenericRpcHandler:
    """Without RegisterAgent: simulated VMs run no agent."""

    async def register(request: pb.RegisterClientRequest, context: Any) -> pb.RegisterClientResponse:
        async with _refusals_as_status(context):
            certificate, expiry = registrar.register(request.registration_nonce_jwt, request.public_key_pem)
        return pb.RegisterClientResponse(client_certificate_pem=certificate, expires_at=timestamp(expiry))

    handler = grpc.unary_unary_rpc_method_handler(register, pb.RegisterClientRequest.FromString, _serialize)
    return grpc.method_handlers_generic_handler(
        "nstance.v1.RegistrationService", {"RegisterOperator": handler}
    )
