"""The gateway as a process of its own: HTTP and gRPC on one event loop."""

import asyncio
from pathlib import Path

import uvicorn
import uvloop

from expertmesh.core.budget import context_length
from expertmesh.core.deployment import Deployment, Service, Status, WorkerPlan
from expertmesh.gateway.admission import Admission
from expertmesh.gateway.dispatcher import Dispatcher
from expertmesh.gateway.http.app import create_app
from expertmesh.gateway.ports import bind, endpoint
from expertmesh.gateway.rpc import RpcServer
from expertmesh.models.store import PackedModel
from expertmesh.transport.engine import EngineClient

CLOSING_SECONDS = 2  # for the last bytes of finished replies


class Gateway:
    def __init__(self, deployment: Deployment, dispatcher: Dispatcher) -> None:
        config = deployment.config
        self._dispatcher = dispatcher
        self._status: Status | None = None
        self._draining = asyncio.Event()
        self._socket = bind(config.host, config.port, "--port")
        host, port = self._socket.getsockname()[:2]
        self._rpc = RpcServer(dispatcher, host, config.grpc_port, config.api_key)
        app = create_app(dispatcher, deployment.model_name, config.api_key, lambda: self._status)
        self._http = uvicorn.Server(
            uvicorn.Config(
                app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=CLOSING_SECONDS
            )
        )
        self.addresses = {"http": f"http://{endpoint(host, port)}", "grpc": self._rpc.address}

    def publish(self, status: Status) -> None:
        self._status = status

    def drain(self, failure: str | None) -> None:
        self._dispatcher.unavailable = "the server is shutting down"
        if failure:
            self._dispatcher.fail(failure)
        self._draining.set()

    async def serve(self) -> None:
        await self._rpc.start()
        http = asyncio.create_task(self._http.serve([self._socket]))
        ends = [asyncio.create_task(self._dispatcher.run()), asyncio.create_task(self._draining.wait())]
        await asyncio.wait([http, *ends], return_when=asyncio.FIRST_COMPLETED)
        await self._rpc.report_unavailable()
        await self._dispatcher.idle.wait()
        self._http.should_exit = True
        await asyncio.gather(http, self._rpc.stop(CLOSING_SECONDS))


def start(deployment: Deployment, plan: WorkerPlan) -> Service:
    model = PackedModel(Path(deployment.model_folder))
    admission = Admission(model, context_length(model.spec, deployment.kv_blocks))
    admission.tokenizer.warm_up()

    async def open_gateway() -> Gateway:
        engine = await EngineClient.connect(deployment.address("attention"))
        return Gateway(deployment, Dispatcher(admission, engine, deployment.config))

    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    gateway = loop.run_until_complete(open_gateway())

    def drain(failure: str | None) -> None:
        loop.call_soon_threadsafe(gateway.drain, failure)

    return Service(
        lambda: loop.run_until_complete(gateway.serve()), gateway.addresses, gateway.publish, drain
    )
