"""Creates a deployment's actors. They belong to the calling process, and die with it."""

import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from expertmesh.core.deployment import Deployment, Status
from expertmesh.core.errors import WorkerError
from expertmesh_orchestrator.control import Orchestrator
from expertmesh_orchestrator.host import Host

FAREWELL_SECONDS = 3  # for the gateway to tell its clients of a failure


def run_deployment(deployment: Deployment, on_ready: Callable[[Status], None]) -> None:
    """Serves until SIGTERM and the end of the running requests. Raises WorkerError if a worker is lost."""
    host: Any = ray.remote(num_cpus=0)(Host)
    hosts = {plan.id: host.remote(deployment, plan) for plan in deployment.workers}
    restarting: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Orchestrator)
    orchestrator = restarting.remote()
    gateway = hosts["gateway-0"]
    # Waiting on a future, unlike `ray.get`, leaves signals to Python.
    status = orchestrator.adopt.remote(deployment, hosts).future().result()
    if isinstance(status, str):
        raise WorkerError(status)

    draining = []
    signal.signal(signal.SIGTERM, lambda *_: draining.append(gateway.drain.remote()))
    watching = orchestrator.watch.remote(deployment, hosts).future()
    on_ready(status)
    failure = watching.result()
    if failure is None and draining:
        return
    with suppress(RayError):
        ray.get([gateway.drain.remote(failure), gateway.ended.remote()], timeout=FAREWELL_SECONDS)
    raise WorkerError(failure or "the gateway lost the attention service")
