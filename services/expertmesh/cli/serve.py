"""`serve`: checks what it can before anything starts, packs the model, and runs the deployment."""

import json
import shlex
from pathlib import Path

from expertmesh.backends.cpu.ops import CpuOps
from expertmesh.core.config import ServeConfig
from expertmesh.core.deployment import Status
from expertmesh.core.host import available_memory, core_budget
from expertmesh.gateway.ports import bind
from expertmesh.gateway.tokenizer import Tokenizer
from expertmesh.models.cache import packed_model
from expertmesh.models.hub import open_checkpoint
from expertmesh_orchestrator.embedded import embedded_ray, private_folder
from expertmesh_orchestrator.policy.topology import plan_deployment


def serve(model: str, config: ServeConfig) -> None:
    bind(config.host, config.port, "--port").close()
    bind(config.host, config.grpc_port, "--grpc-port").close()
    cores = core_budget(config.threads)
    packed = packed_model(open_checkpoint(model), config.quantize, CpuOps(cores).quantize)
    with private_folder() as folder:
        deployment = plan_deployment(config, model, packed, folder, cores, available_memory())
        with embedded_ray(folder, actors=len(deployment.workers) + 1):
            from expertmesh_orchestrator.launch import run_deployment

            run_deployment(deployment, lambda status: _announce(status, config, packed.folder))


def _announce(status: Status, config: ServeConfig, folder: Path) -> None:
    addresses = next(worker.details for worker in status.workers if worker.service == "gateway")
    question = "What is a mixture of experts?"
    if Tokenizer(folder).has_chat_template:
        route, body = (
            "chat/completions",
            {"messages": [{"role": "user", "content": question}], "max_tokens": 100},
        )
    else:
        route, body = "completions", {"prompt": question, "max_tokens": 100}
    key = ' -H "Authorization: Bearer $EXPERTMESH_API_KEY"' if config.api_key else ""
    print(
        f"expertmesh is ready: {status.model} ({status.precision})\n"
        f"  HTTP  {addresses['http']}/v1\n"
        f"  gRPC  {addresses['grpc']}\n"
        "Try:\n"
        f"  curl {addresses['http']}/v1/{route} -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(json.dumps(body))}",
        flush=True,
    )
