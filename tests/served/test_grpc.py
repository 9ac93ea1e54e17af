import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from expertmesh import SamplingParams
from expertmesh.v1 import inference_pb2 as messages

HELLO = [{"role": "user", "content": "Hello"}]


def test_text_and_chat_stream_what_the_python_api_gives(server, llm):
    options = {"max_tokens": 20, "seed": 0, "stop": ["never"], "ignore_eos": True}
    params = SamplingParams(**options)
    for prompt, expected in [
        ({"text": "Hello"}, llm.generate("Hello", params)[0]),
        ({"chat": {"messages": HELLO}}, llm.chat(HELLO, params)),
    ]:
        parts = list(server.generate(messages.GenerateRequest(params=options, **prompt)))
        assert "".join(part.text for part in parts) == expected.text
        assert [part.finish_reason for part in parts] == [0] * 19 + [messages.FINISH_REASON_LENGTH]


@pytest.mark.parametrize(
    ("fields", "key", "code", "complaint"),
    [
        ({"text": "a"}, "wrong", grpc.StatusCode.UNAUTHENTICATED, "API key"),
        ({}, None, grpc.StatusCode.INVALID_ARGUMENT, "the prompt is empty"),
        ({"tokens": {"ids": [2**40]}}, None, grpc.StatusCode.INVALID_ARGUMENT, "outside the vocabulary"),
        ({"text": "a", "params": {"top_p": 2}}, None, grpc.StatusCode.INVALID_ARGUMENT, "top_p"),
    ],
)
def test_a_refusal_has_its_status_code(server, fields, key, code, complaint):
    with pytest.raises(grpc.RpcError, match=complaint) as refusal:
        next(server.generate(messages.GenerateRequest(**fields), key))
    assert refusal.value.code() == code


@pytest.mark.parametrize("service", ["", "expertmesh.v1.Inference"])
def test_health_needs_no_key(server, service):
    reply = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest(service=service))
    assert reply.status == reply.SERVING


def test_reflection_needs_the_key(server):
    def services(key):
        question = iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        stub = reflection_pb2_grpc.ServerReflectionStub(server.channel)
        (reply,) = stub.ServerReflectionInfo(question, metadata=[("authorization", f"Bearer {key}")])
        return [service.name for service in reply.list_services_response.service]

    assert "expertmesh.v1.Inference" in services("secret")
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        services("wrong")
