"""Flags and a config file for each field of a config class."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeAlias, get_args, get_origin

import msgspec
import typer
import yaml

from expertmesh.core.config import EngineConfig
from expertmesh.core.errors import ConfigError

Command: TypeAlias = Callable[..., None]


def with_options(kind: type[EngineConfig]) -> Callable[[Command], Command]:
    """Turns a command's `config` parameter into flags. They override the file given with --config."""
    fields = msgspec.structs.fields(kind)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(config: Path | None, **arguments: Any) -> None:
            flags = {field.name: arguments.pop(field.name) for field in fields}
            given = {name: value for name, value in flags.items() if value is not None}
            command(config=kind.parse((read_config(config) if config else {}) | given), **arguments)

        own = [one for one in inspect.signature(command).parameters.values() if one.name != "config"]
        file = _keyword("config", Path, typer.Option(help="A YAML file with any of the options below."))
        parameters = [*own, file, *map(_flag, fields)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {one.name: one.annotation for one in parameters}
        return run

    return decorate


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        options: dict[Any, Any] = {}
        for key, value in node.value:
            if (name := str(key.value).replace("-", "_")) in options:
                raise yaml.MarkedYAMLError(problem=f"{name} is given twice", problem_mark=key.start_mark)
            options[name] = self.construct_object(value, deep=True)
        return options


def read_config(path: Path) -> dict[str, object]:
    try:
        options = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            cause = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise ConfigError(f"{path} is not valid YAML: {cause}") from None
    if not isinstance(options, dict | None):
        raise ConfigError(f"{path} must hold lines like 'port: 8000'")
    return options or {}


def _flag(field: msgspec.structs.FieldInfo) -> inspect.Parameter:
    kind, meta = get_args(field.type)
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    option = typer.Option(
        help=meta.description,
        envvar=(meta.extra or {}).get("env"),
        show_default=field.default is not None and str(field.default),
    )
    return _keyword(field.name, kind, option)


def _keyword(name: str, kind: Any, option: object) -> inspect.Parameter:
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
