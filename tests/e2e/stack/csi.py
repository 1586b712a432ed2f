"""The part of the zonal CSI driver that runs for each VM: it registers with the kubelet, and mounts."""

import grpc

DRIVER = "zonal.e2e.cnpg.nstance.dev"

messages = grpc.protos("tests/e2e/stack/csi.proto")


async def serve(vm, is_attached):
    """Returns the running server. `is_attached(volume, node)` is the cloud's word."""

    async def info(request, context):
        return messages.PluginInfo(type="CSIPlugin", name=DRIVER, supported_versions=["1.0.0"])

    async def node_info(request, context):
        return messages.NodeInfo(node_id=vm.provider_id)

    async def nothing(request, context):
        return messages.Empty()

    async def publish(request, context):
        if not is_attached(request.volume_id, vm.name):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the volume is not attached")
        script = 'mount --mkdir --bind "/volumes/$2" "$1"'
        return await shell(context, script, request.target_path, request.volume_id)

    async def unpublish(request, context):
        return await shell(context, '[ ! -e "$1" ] || { umount "$1"; rmdir "$1"; }', request.target_path)

    async def shell(context, script, *arguments):
        if not await vm.run("sh", "-c", script, "-", *arguments):
            await context.abort(grpc.StatusCode.INTERNAL, f"{script} failed")
        return messages.Empty()

    empty = messages.Empty
    server = grpc.aio.server(
        handlers=[
            _service(
                "pluginregistration.Registration",
                GetInfo=(info, empty),
                NotifyRegistrationStatus=(nothing, empty),
            ),
            _service(
                "csi.v1.Node",
                NodeGetInfo=(node_info, empty),
                NodeGetCapabilities=(nothing, empty),
                NodePublishVolume=(publish, messages.Publish),
                NodeUnpublishVolume=(unpublish, messages.Unpublish),
            ),
        ]
    )
    socket = vm.var / "lib/kubelet/plugins_registry/zonal.sock"
    socket.parent.mkdir(parents=True)
    server.add_insecure_port(f"unix:{socket}")
    await server.start()
    return server


def _service(name, **methods):
    handlers = {
        method: grpc.unary_unary_rpc_method_handler(
            answer, request.FromString, lambda r: r.SerializeToString()
        )
        for method, (answer, request) in methods.items()
    }
    return grpc.method_handlers_generic_handler(name, handlers)
