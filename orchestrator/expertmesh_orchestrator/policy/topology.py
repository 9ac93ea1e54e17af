"""Which workers a deployment has, and the cores and memory that each gets."""

from pathlib import Path

from expertmesh.core.budget import kv_capacity
from expertmesh.core.config import ServeConfig
from expertmesh.core.deployment import Deployment, WorkerPlan
from expertmesh.models.store import PackedModel
from expertmesh_orchestrator.policy.placement import even_placement

CONTROL_PROCESSES = 4  # `serve`, the orchestrator, and Ray's daemons, which weigh about as much as two


def plan_deployment(
    config: ServeConfig, name: str, model: PackedModel, run_folder: Path, cores: list[int], free_memory: int
) -> Deployment:
    placement = even_placement(model.spec, config.expert_workers)
    workers = plan_workers(cores, len(placement.held))
    processes = len(workers) + CONTROL_PROCESSES
    return Deployment(
        config=config,
        model_name=name,
        precision=model.manifest.precision,
        model_folder=str(model.folder),
        run_folder=str(run_folder),
        kv_blocks=kv_capacity(config, model.spec, model.manifest.weight_bytes, processes, free_memory),
        placement=placement,
        workers=workers,
    )


def plan_workers(cores: list[int], expert_workers: int) -> list[WorkerPlan]:
    """Attention, the experts and sampling run in turn, so each has all the cores.

    Expert workers run at the same time. They divide the cores if there are enough, and otherwise share.
    """
    count = len(cores)
    experts = [
        WorkerPlan(
            "experts", index, cores[index * count // expert_workers : (index + 1) * count // expert_workers]
        )
        if expert_workers <= count
        else WorkerPlan("experts", index, [cores[index % count]], spins=False)
        for index in range(expert_workers)
    ]
    return [
        WorkerPlan("gateway", 0, cores),
        WorkerPlan("attention", 0, cores),
        *experts,
        WorkerPlan("kv_cache", 0, cores),
        WorkerPlan("sampling", 0, cores),
    ]
