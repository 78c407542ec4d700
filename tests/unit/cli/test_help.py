import pytest
import typer.main
from typer.testing import CliRunner

from berth.cli import app

COMMANDS = typer.main.get_command(app).commands


def get_help(*arguments):
    result = CliRunner().invoke(app, [*arguments, "--help"], terminal_width=80)
    assert result.exit_code == 0
    return result.output


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_shows_no_python_types(command):
    text = get_help(*command).replace("<think>", "")
    assert "<" not in text and "None" not in text and "Args:" not in text


def test_every_parameter_has_a_sentence_of_help():
    for command in COMMANDS.values():
        for parameter in command.params:
            assert parameter.help.endswith("."), (command.name, parameter.name)


def test_first_screen_of_serve_has_the_common_options():
    first_screen = "\n".join(get_help("serve").splitlines()[:30])
    for flag in ("--name", "--device", "--context", "--host", "--port", "--api-key"):
        assert f"\n  {flag} " in first_screen
    assert "Default: 8000." in first_screen and "--max-body-bytes" not in first_screen
