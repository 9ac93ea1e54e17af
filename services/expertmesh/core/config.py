"""Every option, defined once. The flags, the config file and `LLM`'s keywords come from these classes."""

import ipaddress
from collections.abc import Mapping
from typing import Annotated, Literal, Self, TypeAlias

import msgspec
from msgspec import Meta

from expertmesh.core.errors import ConfigError

Precision: TypeAlias = Literal["int8", "int4"]


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    quantize: Annotated[
        Precision | None, Meta(description="Quantise the weights. Default: the checkpoint's precision.")
    ] = None
    quantize_kv: Annotated[
        Literal["int8"] | None, Meta(description="Halve the KV cache. Default: 16 bits.")
    ] = None
    threads: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Cores for all services together. Default: every physical core allowed."),
    ] = None
    memory_gb: Annotated[
        Annotated[float, Meta(gt=0, le=1e6)] | None,
        Meta(description="Memory for weights, KV cache and processes. Default: from what is free."),
    ] = None
    kv_cache_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Tokens that the KV cache may grow to. Default: from the memory budget."),
    ] = None
    max_sequences: Annotated[int, Meta(ge=1, le=4096, description="Requests that run at once.")] = 64
    prefill_chunk: Annotated[int, Meta(ge=1, le=16384, description="Prompt tokens in one step.")] = 512
    shared_prefill_chunk: Annotated[
        int, Meta(ge=1, description="Prompt tokens in a step that other requests are waiting on for a token.")
    ] = 128
    prefix_cache: Annotated[bool, Meta(description="Reuse the KV cache of earlier prompts.")] = True

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step."""
        return self.prefill_chunk + self.max_sequences

    @classmethod
    def parse(cls, options: Mapping[str, object]) -> Self:
        try:
            return msgspec.convert(options, cls)
        except msgspec.ValidationError as error:
            problem, _, name = str(error).partition(" - at `$.")
            if name:
                name = name.rstrip("`")
                problem = f"{name} is {options[name]!r}: {problem}"
            raise ConfigError(f"invalid option: {problem}") from None


class ServeConfig(EngineConfig, frozen=True, kw_only=True):
    host: Annotated[
        str, Meta(description="The address to listen on. Beyond loopback it needs an API key.")
    ] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="The HTTP port; 0 picks a free one.")] = 8000
    grpc_port: Annotated[int, Meta(ge=0, le=65535, description="The gRPC port; 0 picks a free one.")] = 50051
    api_key: Annotated[
        Annotated[str, Meta(pattern=r"^[!-~]+$")] | None,
        Meta(description="The bearer token that clients must send.", extra={"env": "EXPERTMESH_API_KEY"}),
    ] = None
    expert_workers: Annotated[int, Meta(ge=1, le=256, description="Workers to split the experts over.")] = 1
    max_requests: Annotated[
        int, Meta(ge=1, description="Prompts that may be running or queued; more are refused.")
    ] = 1024
    client_timeout: Annotated[
        float, Meta(gt=0, le=86400, description="Seconds for which a client may leave its stream unread.")
    ] = 60.0
    worker_timeout: Annotated[
        float,
        Meta(gt=0, le=86400, description="Seconds without progress after which a worker counts as dead."),
    ] = 30.0

    def __post_init__(self) -> None:
        if self.api_key is None and not _is_loopback(self.host):
            raise ConfigError(
                f"host {self.host} is open to other machines, so it needs an API key (--api-key)"
            )
        if self.port == self.grpc_port != 0:
            raise ConfigError(f"port and grpc_port are both {self.port}; choose two")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
