import json
import os
import shutil
import socket

import pytest

from expertmesh import SamplingParams
from expertmesh.cli.options import read_config
from expertmesh.core.errors import ConfigError
from tests.support.server import run_cli

FREE_PORTS = ["--port", 0, "--grpc-port", 0]
GREEDY = SamplingParams(max_tokens=12, temperature=0)


def output(*arguments, **options):
    result = run_cli(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(*arguments):
    result = run_cli(*arguments, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def ask(question):
    return {"role": "user", "content": question}


def test_generate(moe, llm):
    assert output("generate", moe, "Hi", "--max-tokens", 12) == llm.chat([ask("Hi")], GREEDY).text + "\n"
    piped = output("generate", moe, "-", "--raw", "--max-tokens", 12, input="\ufeffHi\r\n")
    assert piped == llm.generate("Hi\n", GREEDY)[0].text + "\n"


def test_chat_remembers_until_cleared(moe, llm):
    first = llm.chat([ask("One")], GREEDY).text
    second = llm.chat([ask("One"), {"role": "assistant", "content": first}, ask("Two")], GREEDY).text
    shown = output("chat", moe, "--max-tokens", 12, "--temperature", 0, input="One\nTwo\n/clear\nOne\n")
    assert shown == f"> {first}\n> {second}\n> > {first}\n> \n"


def test_a_wrong_model_gets_one_line(moe, tmp_path):
    assert "nobody/nothing is neither a folder nor" in refusal("serve", "nobody/nothing", *FREE_PORTS)
    assert "the folder ./nothing does not exist" in refusal("generate", "./nothing", "Hi")
    copy = shutil.copytree(moe, tmp_path / "model")
    os.truncate(min(copy.glob("*.safetensors")), 5000)
    assert "is cut short or damaged" in refusal("serve", copy, *FREE_PORTS)
    (copy / "config.json").write_text('{"model_type": "mamba"}')
    assert "the architecture 'mamba' is not supported" in refusal("serve", copy, *FREE_PORTS)


@pytest.mark.usefixtures("llm")
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--memory-gb", 0.3], "not enough memory"),
        (["--expert-workers", 8], "expert_workers is 8, but the model has only 7"),
        (["--host", "0.0.0.0"], "needs an API key"),
        (["--max-sequences", 0], "max_sequences is 0"),
        (["--config", "nothing.yaml"], "cannot read nothing.yaml"),
    ],
)
def test_a_deployment_that_cannot_work_gets_one_line(moe, flags, complaint):
    assert complaint in refusal("serve", moe, *FREE_PORTS, *flags)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use_gets_one_line(moe, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal("serve", moe, *FREE_PORTS, flag, port)
    assert f"127.0.0.1:{port}: address already in use; choose another {flag}" in line
    assert "no expertmesh server answers" in refusal("status", "--url", f"127.0.0.1:{port}")


@pytest.mark.usefixtures("llm")
def test_flags_override_the_config_file(moe, tmp_path):
    (config := tmp_path / "config.yaml").write_text("kv-cache-tokens: 32\n")
    command = ["generate", moe, "Hi", "--max-tokens", 40, "--config", config]
    assert "maximum context length is 32" in refusal(*command)
    assert output(*command, "--kv-cache-tokens", 96)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_may_be_saved_in_any_usual_way(tmp_path, encoding):
    (config := tmp_path / "config.yaml").write_bytes("# é\r\nport: 1\r\n\r\ngrpc-port: 2".encode(encoding))
    assert read_config(config) == {"port": 1, "grpc_port": 2}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("port: 1\nport: 2", "line 2: port is given twice"),
        ("port = 1", "lines like"),
        ("a: [", "not valid YAML"),
    ],
)
def test_an_unclear_config_file_is_refused(tmp_path, text, complaint):
    (config := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=complaint):
        read_config(config)


def test_bench_sweeps_a_model_and_a_server(moe, server):
    for target in ([moe], [server.url, "--api-key", "secret"]):
        sweep = ["--prompt", "1,40", "--streams", "1,2", "--generate", 300, "--repeats", 1]
        rows = json.loads(output("bench", "speed", *target, *sweep, "--json"))
        assert [(row["prompt"], row["streams"]) for row in rows] == [(1, 1), (1, 2), (40, 1), (40, 2)]
        assert all(0 < row["gap_p50_ms"] <= row["gap_p99_ms"] and row["memory_mb"] > 10 for row in rows)


def test_bench_quality_compares_with_the_checkpoint(moe):
    options = ["--windows", 2, "--window", 64, "--json"]
    (same,), (int4,) = (
        json.loads(output("bench", "quality", moe, *options, *more)) for more in ([], ["--quantize=int4"])
    )
    assert (same["mean_kl"], same["same_top_token"]) == (0, 1)
    assert int4["mean_kl"] > 0
    assert int4["reference_perplexity"] == same["perplexity"]
    assert int4["weights_mb"] < same["weights_mb"]


def test_doctor_shows_a_forced_tier():
    assert "kernels           portable (" in output(
        "doctor", env=os.environ | {"EXPERTMESH_KERNELS": "portable"}
    )
