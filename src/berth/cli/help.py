"""The layout of `--help`: plain text in sections, with the most used options first.

Typer's own layout shows Python types such as `<bool>`, and its tables leave little room for text.
The parameters are typed as `Any` because Typer keeps its Click classes private.
"""

from typing import Any

from typer.core import TyperCommand, TyperGroup


class SectionedCommand(TyperCommand):
    """A command whose help lists its parameters under the heading in `rich_help_panel`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [p for p in self.params if p.param_type_name == "argument"]
        return ["[OPTIONS]", *(str(argument.metavar) for argument in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_sections(self.get_params(ctx), formatter)


class SectionedGroup(TyperGroup):
    """The top-level command, whose help lists the other commands and then its own options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        summaries = {
            name: (command.help or "").split("\n")[0] for name, command in self.commands.items()
        }
        with formatter.section("Commands"):
            formatter.write_dl(list(summaries.items()))
        _write_sections(self.get_params(ctx), formatter)


def _write_sections(parameters: list[Any], formatter: Any) -> None:
    sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
    for parameter in parameters:
        if parameter.param_type_name == "argument":
            sections["Arguments"].append((parameter.metavar, parameter.help))
        else:
            heading = getattr(parameter, "rich_help_panel", None) or "Options"
            sections.setdefault(heading, []).append(_describe_option(parameter))
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=24)


def _describe_option(option: Any) -> tuple[str, str]:
    usage = " / ".join(filter(None, [", ".join(option.opts), *option.secondary_opts]))
    sentences = [option.help]
    if not option.is_flag:
        usage += f" {option.metavar}"
        # A shared option has no default in the parser, and gives its real one as `show_default`.
        default = option.show_default if isinstance(option.show_default, str) else option.default
        if default not in (None, ""):
            sentences.append(f"Default: {default}.")
    if option.multiple:
        sentences.append("Repeatable.")
    return usage, " ".join(sentences)
