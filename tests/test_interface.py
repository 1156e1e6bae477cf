"""All that a release offered must stay. `interface.txt` lists it, and a release adds its own lines with:

python -m tests.test_interface | sort -u - tests/interface.txt -o tests/interface.txt
"""

import importlib
import inspect
import pkgutil
import typing
from pathlib import Path

import typer.main
from pydantic import BaseModel

import fedgap
from fedgap import cli
from fedgap.config import federation
from fedgap.federated import strategies

RELEASED = Path(__file__).with_name("interface.txt")
# Beside `__all__`, the paths that users' code and stored files name.
PATHS = (
    "fedgap.cli:main",
    "fedgap.job:main",
    "fedgap.sweeps.trial:main",
    "fedgap.registry.pyfunc:_load_pyfunc",
    "fedgap.evaluation.results:Results",
    "fedgap.sweeps.results:conclude",
    "fedgap.data.synthetic:write_head_ct",
    "fedgap.targets.target:Target",
)


def offered():
    found = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (fedgap, fedgap.azure)
        for name in module.__all__
    }
    found |= {path: pkgutil.resolve_name(path) for path in PATHS}
    for each in pkgutil.iter_modules(strategies.__path__, f"{strategies.__name__}."):
        members = inspect.getmembers(importlib.import_module(each.name), callable)
        found |= {f"{each.name}.{name}": own for name, own in members if own.__module__ == each.name and name[0] != "_"}
    lines = {line for name, own in found.items() for line in of_python(name, own)}
    lines |= set(of_command("fedgap", typer.main.get_command(cli._app())))
    for settings in (fedgap.Study, federation.FederationFile, federation.ServerFile, federation.SiteFile):
        lines |= set(of_keys(settings))
    return lines


def of_python(name, thing):
    """A parameter that can be given by position has its place, and one that has a default says so."""
    yield f"python {name}"
    if inspect.isfunction(thing):
        for at, parameter in enumerate(inspect.signature(thing).parameters.values()):
            yield f"python {name}({parameter.name})"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"python {name}({parameter.name}) is argument {at}"
            if parameter.default is not parameter.empty:
                yield f"python {name}({parameter.name}) is optional"
    elif inspect.isclass(thing):
        own = [kind for kind in thing.__mro__ if kind.__module__.startswith("fedgap")]
        for member in {member for kind in own for member in (*vars(kind), *inspect.get_annotations(kind))}:
            if not member.startswith(("_", "model_")) or member == "__init__":
                yield from of_python(f"{name}.{member}", inspect.getattr_static(thing, member, None))


def of_command(words, command):
    yield f"command {words}"
    for parameter in command.params:
        yield from (f"command {words} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield from of_command(f"{words} {name}", inner)


def of_keys(settings):
    """Each block's keys, and the words that each accepts."""
    settings.model_rebuild()
    for key, field in settings.model_fields.items():
        yield f"key {settings.__name__}.{key}"
        pending = [field.annotation]
        while pending:
            kind = pending.pop()
            if typing.get_origin(kind) is typing.Literal:
                yield from (f"key {settings.__name__}.{key}: {word}" for word in typing.get_args(kind))
            elif inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from of_keys(kind)
            else:
                pending += typing.get_args(kind)


def test_nothing_that_was_released_has_gone():
    released = set(RELEASED.read_text().splitlines())
    assert {"python fedgap.run(out) is argument 1", "command fedgap run --explain", "key Training.lr"} <= released
    assert sorted(released - offered()) == []


if __name__ == "__main__":
    print("\n".join(sorted(offered())))
