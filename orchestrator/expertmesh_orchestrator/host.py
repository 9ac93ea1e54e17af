"""The one actor that hosts any service."""

import asyncio
import os
import threading
from concurrent.futures import Future
from importlib import import_module
from importlib.metadata import version

import ray

from expertmesh.core.deployment import Deployment, Service, Status, WorkerPlan, WorkerStatus


class Host:
    """Runs a service on a thread of its own. Every call may be repeated, as a new orchestrator does."""

    def __init__(self, deployment: Deployment, plan: WorkerPlan) -> None:
        self._plan = plan
        self._started: Future[Service] = Future()
        self._ended: Future[None] = Future()
        threading.Thread(target=self._live, args=(deployment,), name=plan.id, daemon=True).start()

    async def ready(self) -> WorkerStatus:
        service, plan = await asyncio.wrap_future(self._started), self._plan
        return own_status(plan.service, plan.id, plan.cpus, service.details)

    async def ended(self) -> None:
        await asyncio.wrap_future(self._ended)

    async def publish(self, status: Status) -> None:
        self._started.result().publish(status)

    async def drain(self, failure: str | None = None) -> None:
        self._started.result().drain(failure)

    def _live(self, deployment: Deployment) -> None:
        try:
            os.sched_setaffinity(0, self._plan.cpus)  # first, so that its memory comes from nearby
            service = import_module(f"expertmesh.{self._plan.service}.service").start(deployment, self._plan)
            self._started.set_result(service)
            self._ended.set_result(service.run())
        except Exception as error:
            for future in (self._started, self._ended):
                if not future.done():
                    future.set_exception(error)


def own_status(service: str, id: str, cpus: list[int], details: dict[str, str]) -> WorkerStatus:
    node = ray.get_runtime_context().get_node_id()
    return WorkerStatus(service, id, os.getpid(), node, cpus, version("expertmesh"), details)
