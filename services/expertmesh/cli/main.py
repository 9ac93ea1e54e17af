"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from expertmesh.cli.options import with_options
from expertmesh.core.config import EngineConfig, ServeConfig
from expertmesh.core.errors import ExpertmeshError
from expertmesh.core.params import SamplingParams

app = typer.Typer(
    help="Serve Mixture-of-Experts language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")]
MaxTokens = Annotated[int | None, typer.Option(help="The most tokens in a reply.")]
Temperature = Annotated[float, typer.Option(help="0 always takes the most likely token.")]
TopK = Annotated[int, typer.Option(help="Draw from this many tokens; 0 allows all.")]
TopP = Annotated[float, typer.Option(help="Draw from the fewest tokens whose probabilities reach this.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
ApiKey = Annotated[str | None, typer.Option(envvar="EXPERTMESH_API_KEY", help="The server's key.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
@with_options(ServeConfig)
def serve(model: Model, config: ServeConfig) -> None:
    """Serve a model over HTTP and gRPC."""
    from expertmesh.cli.serve import serve

    serve(model, config)


@app.command()
@with_options(EngineConfig)
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="What to ask; - reads standard input.")],
    config: EngineConfig,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    seed: Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this string; may be repeated.")] = None,
) -> None:
    """Answer one prompt, without a server."""
    from expertmesh.cli import local

    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    local.generate(
        model, config, prompt, raw, SamplingParams(max_tokens=max_tokens, stop=stop or (), **options)
    )


@app.command()
@with_options(EngineConfig)
def chat(
    model: Model,
    config: EngineConfig,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.7,
    top_k: TopK = 0,
    top_p: TopP = 0.95,
    seed: Seed = None,
) -> None:
    """Talk to a model in the terminal, without a server."""
    from expertmesh.cli import local

    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    local.chat(model, config, system, params)


@app.command()
def status(
    url: Annotated[str, typer.Option(help="The server's address.")] = "http://127.0.0.1:8000",
    api_key: ApiKey = None,
    json: Json = False,
) -> None:
    """Show a running server's workers."""
    from expertmesh.cli.status import show_status

    show_status(url, api_key, json)


@app.command()
def doctor() -> None:
    """Show the kernels, cores and memory that expertmesh finds on this host."""
    from expertmesh.cli.doctor import show_host

    show_host()


bench = typer.Typer(help="Measure speed and quality.", no_args_is_help=True)
app.add_typer(bench, name="bench")
Text = Annotated[Path | None, typer.Option(help="A UTF-8 file to read. Default: Python's own manual.")]


@bench.command()
@with_options(EngineConfig)
def speed(
    target: Annotated[str, typer.Argument(help="A model to run in this process, or a server's URL.")],
    config: EngineConfig,
    prompt: Annotated[str, typer.Option(help="Prompt lengths in tokens, separated by commas.")] = "512",
    streams: Annotated[str, typer.Option(help="Numbers of concurrent requests, likewise.")] = "1",
    generate: Annotated[int, typer.Option(min=0, help="Tokens to time after the first.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each case; the median is shown.")] = 3,
    text: Text = None,
    api_key: ApiKey = None,
    json: Json = False,
) -> None:
    """Time prefill and decode for each prompt length and number of streams."""
    from expertmesh.cli.bench import commands

    commands.speed(target, config, api_key, commands.cases(prompt, streams, generate), repeats, text, json)


@bench.command()
@with_options(EngineConfig)
def quality(
    model: Model,
    config: EngineConfig,
    text: Text = None,
    windows: Annotated[int, typer.Option(min=1, help="Runs of the text to score.")] = 8,
    window: Annotated[int, typer.Option(min=4, help="Tokens in each; its second half is scored.")] = 512,
    json: Json = False,
) -> None:
    """Measure perplexity, and how far --quantize moves the model from its checkpoint."""
    from expertmesh.cli.bench import commands

    commands.quality(model, config, text, windows, window, json)


def main() -> None:
    # The libraries' advice is for their own users.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        app()
    except ExpertmeshError as error:
        sys.exit(f"expertmesh: {error}")
    except MemoryError:
        sys.exit("expertmesh: out of memory")
