"""The tools of a request. Each one that the client runs is offered to the model as a function."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Discriminator, Field, Tag, model_validator

from berth.protocol.errors import FieldError, shorten
from berth.protocol.fields import TolerantModel
from berth.protocol.structured_output import MAX_TOOLS
from berth.utils.validation import Json

CUSTOM_ARGUMENT = "input"  # the only argument of the function that stands for a custom tool
SEARCH_TOOL_NAME = "tool_search"
_DEFAULT_NAMESPACE = "functions"
_ToolMode = Literal["none", "auto", "required"]


class _NamedTool(TolerantModel):
    name: str = Field(min_length=1)
    description: str | None = None
    defer_loading: bool = Field(default=False, exclude=True)  # Every tool is offered at once.


class FunctionToolParam(_NamedTool):
    """A tool whose arguments are a JSON object."""

    type: Literal["function"]
    parameters: Json | None = None
    strict: bool | None = None

    def describe_function(self) -> Json:
        return {"parameters": self.parameters, "strict": self.strict or None}


class CustomToolFormat(TolerantModel):
    """The form of a custom tool's input. A grammar is shown to the model, and is not enforced."""

    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None


class CustomToolParam(_NamedTool):
    """A tool whose input is one string, such as Codex's `apply_patch`."""

    type: Literal["custom"]
    format: CustomToolFormat = CustomToolFormat()

    def describe_function(self) -> Json:
        description = "The tool's whole input, as plain text."
        if grammar := self.format.definition:
            kind = "regular expression" if self.format.syntax == "regex" else "Lark grammar"
            description += f" It must match this {kind}:\n{grammar}"
        properties = {CUSTOM_ARGUMENT: {"type": "string", "description": description}}
        schema = {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}
        return {"parameters": schema | {"additionalProperties": False}}


class SearchToolParam(TolerantModel):
    """A tool with which the model asks the client for more tools."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: Json | None = None

    @property
    def name(self) -> str:
        return SEARCH_TOOL_NAME

    def describe_function(self) -> Json:
        return {"parameters": self.parameters}


class NamespaceToolParam(_NamedTool):
    """A named group of tools."""

    type: Literal["namespace"]
    tools: list[Annotated[FunctionToolParam | CustomToolParam, Field(discriminator="type")]] = (
        Field(max_length=MAX_TOOLS, fail_fast=True)
    )


class HostedToolParam(TolerantModel):
    """A tool that only OpenAI's servers or models have, such as `web_search`. It is left out."""

    type: str

    @model_validator(mode="after")
    def _report_type(self) -> Self:
        return self.model_copy(update={"unknown_fields": {}}).ignoring(self.type)


def _classify_tool(tool: Any) -> str:
    fields = tool if isinstance(tool, dict) else getattr(tool, "__dict__", {})
    kind = fields.get("type")
    is_client_search = kind == "tool_search" and fields.get("execution") == "client"
    is_offered = is_client_search or kind in ("function", "custom", "namespace")
    return f"{kind} tool" if is_offered else "hosted tool"


_CallableTool = FunctionToolParam | CustomToolParam | SearchToolParam
AnyTool = Annotated[
    Annotated[FunctionToolParam, Tag("function tool")]
    | Annotated[CustomToolParam, Tag("custom tool")]
    | Annotated[SearchToolParam, Tag("tool_search tool")]
    | Annotated[NamespaceToolParam, Tag("namespace tool")]
    | Annotated[HostedToolParam, Tag("hosted tool")],
    Discriminator(_classify_tool),
]
ToolList = Annotated[list[AnyTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class ToolReference(TolerantModel):
    """Names one of the request's tools."""

    type: str
    name: str | None = None
    namespace: str | None = None


class ToolChoiceParam(ToolReference):
    """Requires a call of one tool or, with the type `allowed_tools`, limits the calls to some."""

    mode: _ToolMode | None = None
    tools: list[ToolReference] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)


AnyToolChoice = Annotated[
    Annotated[_ToolMode, Tag("a mode")] | Annotated[ToolChoiceParam, Tag("an object")],
    Discriminator(lambda value: "a mode" if isinstance(value, str) else "an object"),
]


class ToolIdentity(NamedTuple):
    """The tool that a function stands for, as the client knows it."""

    type: str
    name: str
    namespace: str | None = None


def flatten_name(name: str, namespace: str | None) -> str:
    """Return the name of the function that stands for a tool."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def echo_tools(tools: Iterable[AnyTool]) -> list[Json]:
    """Return the tools that the model was offered, as a response lists them."""
    return [
        tool.model_dump(exclude_none=not isinstance(tool, FunctionToolParam))
        for tool in tools
        if not isinstance(tool, HostedToolParam)
    ]


class ToolSet:
    """The functions that stand for a request's tools. The last definition of a tool applies."""

    def __init__(self, tools: Iterable[AnyTool]) -> None:
        self._identities: dict[str, ToolIdentity] = {}
        self._functions: dict[str, Json] = {}
        for tool in tools:
            if isinstance(tool, NamespaceToolParam):
                for index, member in enumerate(tool.tools):
                    # A namespace's description can be long, so only its first tool repeats it.
                    self._add(member, tool.name, None if index else tool.description)
            elif not isinstance(tool, HostedToolParam):
                self._add(tool, None, None)

    def _add(self, tool: _CallableTool, namespace: str | None, preface: str | None) -> None:
        name = flatten_name(tool.name, namespace)
        identity = ToolIdentity(tool.type, tool.name, namespace)
        if self._identities.setdefault(name, identity) != identity:
            problem = f"has two tools that the model would know as {shorten(name)!r}. Rename one."
            raise FieldError("tools", problem)
        description = "\n\n".join(filter(None, (preface, tool.description))) or None
        function = {"name": name, "description": description, **tool.describe_function()}
        self._functions[name] = {"type": "function", "function": function}

    @property
    def function_names(self) -> list[str]:
        return list(self._functions)

    def identify(self, function_name: str) -> ToolIdentity:
        """Return the tool that the model called. A name that it made up counts as a function's."""
        return self._identities.get(function_name) or ToolIdentity("function", function_name)

    def build_chat_fields(self, choice: AnyToolChoice) -> Json:
        """Return a chat request's `tools` and `tool_choice`."""
        functions = self._functions
        chat_choice: str | Json
        if isinstance(choice, str):
            chat_choice = choice
        elif choice.type == "allowed_tools":
            allowed = {name for tool in choice.tools or () for name in self._find_names(tool)}
            functions = {name: tool for name, tool in functions.items() if name in allowed}
            chat_choice = choice.mode or "auto"
        elif len(names := self._find_names(choice)) == 1:
            chat_choice = {"type": "function", "function": {"name": names[0]}}
        else:
            wanted = shorten(choice.name or choice.type)
            problem = f"asks for {wanted!r}, which should be one function or custom tool in tools."
            raise FieldError("tool_choice", problem)
        if not functions and chat_choice != "required":
            return {}
        return {"tools": list(functions.values()), "tool_choice": chat_choice}

    def _find_names(self, reference: ToolReference) -> list[str]:
        """Return the functions that a reference means. It need not give a tool's namespace."""
        identities = self._identities.items()
        if reference.type == "namespace":
            return [name for name, tool in identities if tool.namespace == reference.name]
        exact = flatten_name(reference.name or reference.type, reference.namespace)
        if exact in self._identities:
            return [exact]
        matches = (name for name, tool in identities if tool.name == reference.name)
        return [] if reference.namespace else list(matches)
