"""An expert worker as a process of its own."""

from pathlib import Path

from expertmesh.backends.cpu.ops import CpuOps
from expertmesh.core.deployment import Deployment, Service, WorkerPlan
from expertmesh.experts.worker import ExpertWorker
from expertmesh.models.store import PackedModel
from expertmesh.transport.experts import expert_server


def start(deployment: Deployment, plan: WorkerPlan) -> Service:
    ops = CpuOps(plan.cpus, plan.spins)
    model = PackedModel(Path(deployment.model_folder))
    held = deployment.placement.held[plan.index]
    worker = ExpertWorker(model, ops, held)
    address = deployment.address("experts", plan.index)
    server = expert_server(
        worker, ops, model.spec, deployment.config.step_tokens, deployment.placement.epoch, address
    )
    return Service(server.run, {"kernels": ops.tier, "experts": str(sum(map(len, held.values())))})
