"""The files that a command line names, and the guard that no output replaces an input or another output.

Files whose names a command makes itself, such as a model's `.tsv`, pass the same guard where those names are made.
"""

from typing import Any

from embedgpu.cli.commands import COMMANDS
from embedgpu.cli.flags import Arguments
from embedgpu.config.specs import specs_of
from embedgpu.system import atomic

_TEXTS_THAT_ARE_PATHS = ("archive", "users_of")
_MOST_NAMED = 4


def _outputs(name: str, arguments: Arguments[Any]) -> dict[str, str]:
    """By flag. `-json -` and the like name no file."""
    values = arguments.values
    outputs = {flag: values[flag] for flag in COMMANDS[name].writes if values.get(flag, "-") != "-"}
    if name == "export":
        outputs["output"] = arguments.positional[1]
    return outputs


def _inputs(name: str, arguments: Arguments[Any]) -> dict[object, str]:
    """By flag or by place. Standard input is always among them."""
    command, values = COMMANDS[name], arguments.values
    specs = command.specs | specs_of(command.own)
    inputs: dict[object, str] = {"stdin": "-"}
    for flag, value in values.items():
        if flag not in command.writes and (specs[flag].kind == "path" or flag in _TEXTS_THAT_ARE_PATHS):
            inputs[flag] = value
    for place, path in enumerate(arguments.positional):
        if place in command.reads:
            inputs[place] = path
    for place, path in enumerate(values.get("filter_by", "").split(",")):
        inputs["filter_by", place] = path
    return inputs


def check_no_loss(name: str, arguments: Arguments[Any]) -> None:
    """Refuse a command line on which an output is also an input, or another output."""
    inputs, outputs = _inputs(name, arguments), _outputs(name, arguments)
    atomic.check_stdout(inputs.values())
    if COMMANDS[name].objective:
        outputs.pop("output", None)  # It is only the start of the files' names.
    if name == "index":  # An index may be saved over the one that it updates.
        outputs.setdefault("output", inputs.pop("update", ""))
    # A model may be saved over the one that it continues.
    atomic.check_distinct(outputs.values(), (path for flag, path in inputs.items() if flag != "init_model"))
    atomic.check_distinct((path for flag, path in outputs.items() if flag != "model"), [inputs.get("init_model")])


def describe_inputs(name: str, arguments: Arguments[Any]) -> str:
    """For a failure that does not know its own file."""
    paths = [f"'{path}'" for place, path in _inputs(name, arguments).items() if path and place != "stdin"]
    return ", ".join(paths[:_MOST_NAMED]) + (" and more" if len(paths) > _MOST_NAMED else "")


def writes_file_to_stdout(name: str, arguments: Arguments[Any]) -> bool:
    """As with `-predictionFile /dev/stdout`. Status lines must then stay out of it."""
    return any(atomic.leads_to(atomic.STDOUT, path) for path in _outputs(name, arguments).values())
