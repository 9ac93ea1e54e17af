"""The orchestrator. It keeps no state of its own, so a restarted one simply adopts the workers again."""

import os
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from expertmesh.core.deployment import Deployment, Status
from expertmesh.core.errors import ExpertmeshError, first_line
from expertmesh_orchestrator.host import own_status


class Orchestrator:
    def adopt(self, deployment: Deployment, hosts: Mapping[str, Any]) -> Status | str:
        """Waits until every worker is ready. Returns their status, or why one failed."""
        pending = {host.ready.remote(): name for name, host in hosts.items()}
        workers = {}
        while pending:
            name, result = _first(pending)
            if isinstance(result, str):
                return result
            workers[name] = result
        myself = own_status("orchestrator", "orchestrator-0", sorted(os.sched_getaffinity(0)), {})
        status = Status(
            model=deployment.model_name,
            precision=deployment.precision,
            placement_epoch=deployment.placement.epoch,
            workers=[*(workers[name] for name in hosts), myself],
        )
        ray.get([host.publish.remote(status) for host in hosts.values()])
        return status

    def watch(self, deployment: Deployment, hosts: Mapping[str, Any]) -> str | None:
        """Waits until a worker ends, and returns why, unless it ended of its own accord."""
        if isinstance(status := self.adopt(deployment, hosts), str):
            return status
        ends = {host.ended.remote(): name for name, host in hosts.items()}
        timeout = deployment.config.worker_timeout
        while not ray.wait(list(ends), timeout=timeout / 2)[0]:
            # Ray reports a dead process at once, but not a stopped one.
            checks = {host.ready.remote(): name for name, host in hosts.items()}
            for silent in ray.wait(list(checks), num_returns=len(checks), timeout=timeout)[1]:
                return f"{checks[silent]} stopped responding"
        failure: str | None = _first(ends)[1]
        return failure


def _first(pending: dict[Any, str]) -> tuple[str, Any]:
    """Takes the first call to finish out of `pending`. Returns its worker, and its result or failure."""
    (finished,), _ = ray.wait(list(pending))
    name = pending.pop(finished)
    try:
        return name, ray.get(finished)
    except RayActorError:
        return name, f"{name} died"
    except RayTaskError as error:
        if isinstance(error.cause, ExpertmeshError):
            return name, str(error.cause)
        print(error, flush=True)  # a fault of ours; Ray forwards this to `serve`
        return name, f"{name} failed: {first_line(error.cause)}"
