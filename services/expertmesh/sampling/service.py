"""Sampling as a process of its own."""

from pathlib import Path

from expertmesh.backends.cpu.ops import CpuOps
from expertmesh.core.deployment import Deployment, Service, WorkerPlan
from expertmesh.models.store import PackedModel
from expertmesh.sampling.worker import SamplingWorker
from expertmesh.transport.sampling import sampling_server


def start(deployment: Deployment, plan: WorkerPlan) -> Service:
    ops = CpuOps(plan.cpus, plan.spins)
    model = PackedModel(Path(deployment.model_folder))
    address = deployment.address("sampling", plan.index)
    server = sampling_server(
        SamplingWorker(model, ops), ops, model.spec.width, deployment.config.step_tokens, address
    )
    return Service(server.run, {"kernels": ops.tier})
