"""Checks that one model can draft tokens for another."""

from berth.checkpoints.checkpoint import Checkpoint
from berth.errors import InputError

_MAX_PADDING = 512  # Models of one family pad their embedding tables to different sizes.
_MAX_RENAMED_SHARE = 0.01  # A fine-tune may rename reserved tokens.
_ADVICE = "Give --draft a smaller model of the same family, or leave the option out."


def check_draft(target: Checkpoint, draft: Checkpoint) -> None:
    """Raise InputError for a mismatch that shows in the metadata, before anything is downloaded."""
    for checkpoint in (target, draft):
        if (task := checkpoint.shape.task) != "text":
            raise InputError(
                f"--draft needs two text models, and {checkpoint.name} is for {task}. "
                "Leave the option out, or set it only in the recipe of a text model.",
                code="incompatible_draft",
            )
    if abs(target.shape.vocab_size - draft.shape.vocab_size) > _MAX_PADDING:
        raise InputError(
            f"The draft model {draft.name} has a vocabulary of {draft.shape.vocab_size:,} tokens, "
            f"and {target.name} has one of {target.shape.vocab_size:,}. {_ADVICE}",
            code="incompatible_draft",
        )


def check_draft_tokenizer(target: Checkpoint, draft: Checkpoint) -> None:
    """Raise InputError unless the same ids stand for the same tokens. It needs the files."""
    ours, theirs = ({i: t for t, i in c.tokenizer().get_vocab().items()} for c in (target, draft))
    different = [i for i, token in ours.items() if theirs.get(i, token) != token]
    if len(different) > _MAX_RENAMED_SHARE * len(ours):
        first = min(different)
        raise InputError(
            f"The draft model {draft.name} has another tokenizer than {target.name}: "
            f"{len(different):,} ids differ, such as {first}, which is {theirs[first][:40]!r} "
            f"in one and {ours[first][:40]!r} in the other. {_ADVICE}",
            code="incompatible_draft",
        )
