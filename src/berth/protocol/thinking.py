"""The template variables that control thinking, and the values that a request gives them."""

from dataclasses import dataclass

from berth.utils.validation import Json

# Each variable that some template has as its switch, with its values for off and on.
SWITCHES: dict[str, tuple[object, object]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning": (False, True),
    "thinking_mode": ("disabled", "enabled"),
    "thinking_option": ("off", "on"),
    "thinking_budget": (0, -1),
    "disable_reasoning": (True, False),
}
EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
NO_EFFORT = "none"


@dataclass(frozen=True, kw_only=True)
class ThinkingControls:
    """How a template lets a request control thinking.

    Attributes:
        can_think: The model thinks, either always or on request.
        switch: The key of `SWITCHES` that the template reads.
        effort_variable: The variable from which the template reads an effort.
        efforts: The members of `EFFORTS` that the template takes.
        off_effort: The effort that turns thinking off, if the template has one.
    """

    can_think: bool = False
    switch: str | None = None
    effort_variable: str | None = None
    efforts: tuple[str, ...] = ()
    off_effort: str | None = None

    def resolve(
        self, enabled: bool | None, effort: str | None, given: Json
    ) -> tuple[Json, list[str]]:
        """Return the variables for `enable_thinking` and `reasoning_effort`, and the unused fields.

        `given` has the client's own variables. They override `enable_thinking`, which overrides
        the effort.
        """
        wishes = {} if enabled is None else {"enable_thinking": enabled}
        if effort is not None:
            wishes["reasoning_effort"] = effort != NO_EFFORT
        variables: Json = {}
        if not (self.switch or self.off_effort):
            thinks = self.can_think
        elif (thinks_as_given := self._read_switch(given)) is not None:
            thinks = thinks_as_given
            variables = self._write_switch(thinks) if self.switch else {}
        else:
            thinks = next(iter(wishes.values()))
            variables = self._write_switch(thinks)
        unused = [field for field, wish in wishes.items() if wish != thinks]

        if thinks and effort not in (None, NO_EFFORT):
            if self.effort_variable in given:
                is_used = given[str(self.effort_variable)] == effort
            elif self.effort_variable and effort in EFFORTS:
                variables[self.effort_variable], is_used = self._find_nearest(effort), True
            else:  # With only a switch, any effort means "on".
                is_used = bool(self.switch) and not self.effort_variable
            unused += [] if is_used else ["reasoning_effort"]
        return variables, unused

    def _read_switch(self, variables: Json) -> bool | None:
        # DeepSeek's templates read `thinking` before `enable_thinking`.
        names = ["thinking", self.switch] if self.switch == "enable_thinking" else [self.switch]
        for name in names:
            if name and name in variables:
                return bool(variables[name] != SWITCHES[name][False])
        if self.off_effort and self.effort_variable in variables:
            return bool(variables[self.effort_variable] != self.off_effort)
        return None

    def _write_switch(self, thinks: bool) -> Json:
        variables: Json = {"enable_thinking": thinks}  # The engines' reasoning parsers read it too.
        if self.switch:
            variables[self.switch] = SWITCHES[self.switch][thinks]
        elif self.effort_variable:
            effort = self._find_nearest("medium") if thinks else self.off_effort
            variables[self.effort_variable] = effort
        return variables

    def _find_nearest(self, effort: str) -> str:
        """Return the closest effort that the template takes, and the higher of two as close."""
        rank = EFFORTS.index(effort)
        return min(reversed(self.efforts), key=lambda each: abs(EFFORTS.index(each) - rank))
