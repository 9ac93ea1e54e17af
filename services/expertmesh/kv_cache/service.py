"""The KV cache as a process of its own."""

from pathlib import Path

from expertmesh.core.deployment import Deployment, Service, WorkerPlan
from expertmesh.core.kv_layout import BLOCK_POSITIONS, KvLayout
from expertmesh.kv_cache.worker import KvCacheWorker
from expertmesh.models.store import PackedModel
from expertmesh.transport.blocks import BlockStoreServer


def start(deployment: Deployment, plan: WorkerPlan) -> Service:
    spec = PackedModel(Path(deployment.model_folder)).spec
    worker = KvCacheWorker(KvLayout(spec, deployment.config), deployment.kv_blocks)
    server = BlockStoreServer(worker, worker.pool, deployment.address("kv_cache", plan.index), worker.prepare)
    return Service(server.run, {"capacity_tokens": str(deployment.kv_blocks * BLOCK_POSITIONS)})
