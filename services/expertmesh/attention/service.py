"""Attention as a process of its own, with stand-ins for the services that it calls."""

from pathlib import Path

from expertmesh.attention.forward import Forward
from expertmesh.attention.worker import AttentionWorker
from expertmesh.backends.cpu.ops import CpuOps
from expertmesh.core.deployment import Deployment, Service, WorkerPlan
from expertmesh.models.store import PackedModel
from expertmesh.transport.blocks import RemoteBlockStore
from expertmesh.transport.engine import EngineServer
from expertmesh.transport.experts import RemoteExperts
from expertmesh.transport.sampling import RemoteSampler


def start(deployment: Deployment, plan: WorkerPlan) -> Service:
    config, placement = deployment.config, deployment.placement
    tokens, timeout = config.step_tokens, config.worker_timeout
    ops = CpuOps(plan.cpus, plan.spins)
    model = PackedModel(Path(deployment.model_folder))
    expert_workers = [deployment.address("experts", index) for index in range(len(placement.held))]
    experts = RemoteExperts(ops, model.spec, tokens, placement, expert_workers, timeout)
    store = RemoteBlockStore(deployment.address("kv_cache", plan.index), timeout)
    sampler = RemoteSampler(ops, model.spec.width, tokens, deployment.address("sampling"), timeout)
    forward = Forward(model, config, ops, experts, store.pool, deployment.kv_blocks)
    server = EngineServer(
        AttentionWorker(config, forward, store, sampler), deployment.address("attention", plan.index)
    )
    return Service(ops.pinned()(server.run), {"kernels": ops.tier})
