"""Where later prompts are likely to depart from a sequence, and so where it leaves resume points.

The prefix cache holds whole blocks, so every position here is a multiple of BLOCK_SIZE.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from berth.protocol.engine_limits import BLOCK_SIZE

# A chat template may rewrite the last few tokens of a prompt in the next turn, such as the
# "<think>\n" that opens an answer whose thoughts it then drops.
_PROMPT_END_MARGIN = 8
_CHECKPOINT_DISTANCES = (256, 2048, 16384)  # From the end of a prompt, in tokens.
_MIN_BRANCH_GAP = 2 * BLOCK_SIZE  # A branch closer than this to an earlier point saves too little.


class Role(NamedTuple):
    """Why a resume point is kept.

    Attributes:
        weight_if_passed: The share of its value that it keeps while a later point can be used
            instead, unless that one is provisional.
        is_provisional: Whether it lies after the last user message. A chat template may rewrite
            all of that text once there is another user message.
        is_output: Whether it lies in generated text, which the next prompt may not repeat.
    """

    weight_if_passed: float
    is_provisional: bool
    is_output: bool = False


OUTPUT = Role(1 / 4, is_provisional=True, is_output=True)


def round_down_to_block(position: int) -> int:
    return position // BLOCK_SIZE * BLOCK_SIZE


@dataclass(slots=True)
class ResumePlan:
    """The resume points that one sequence is to leave.

    Attributes:
        continues_turn: Whether the prompt ends with something other than a user's message, such as
            the result of a tool call.
        follows_output: Whether the output gets a point too. Of several beams or samples, none does.
        roles: The points in the prompt, by position. It is None until `update` is called.
    """

    prompt_len: int
    continues_turn: bool = False
    follows_output: bool = False
    roles: dict[int, Role] | None = field(default=None, init=False)

    def update(self, num_computed: int, last_point: int, branch: int) -> None:
        """Choose the points from `num_computed` to the end of the prompt.

        Args:
            num_computed: Where the sequence resumes.
            last_point: The position of the last point that exists up to there, or 0.
            branch: Where the sequence leaves what the full-attention pool has cached. Another
                prompt went the same way that far, so a third one may well do so.
        """
        roles = {}
        for number, distance in enumerate(_CHECKPOINT_DISTANCES, 1):
            position = round_down_to_block(self.prompt_len - distance)
            if position - last_point >= _CHECKPOINT_DISTANCES[0]:
                roles[position] = Role(4**-number, self.continues_turn)
        end = max(self.prompt_len - _PROMPT_END_MARGIN, num_computed)
        roles[round_down_to_block(end)] = Role(1 / 4, self.continues_turn)
        if branch - last_point >= _MIN_BRANCH_GAP:
            roles[branch] = Role(1 / 4, self.continues_turn)
        first = max(num_computed, BLOCK_SIZE)
        self.roles = {p: role for p, role in roles.items() if first <= p <= self.prompt_len}

    def list_points(self, start: int, end: int) -> dict[int, Role]:
        """Return the points that a sequence passes between `start`, exclusive, and `end`."""
        points = {p: role for p, role in (self.roles or {}).items() if start < p <= end}
        if self.follows_output and round_down_to_block(end) > max(start, self.prompt_len):
            points[round_down_to_block(end)] = OUTPUT
        return points
