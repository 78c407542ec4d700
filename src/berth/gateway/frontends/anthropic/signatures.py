"""The signatures of thinking blocks, which clients store and send back without reading them.

Berth verifies no signature, since a client may write any history that it likes. It uses one only to
carry reasoning that the client asked not to be shown, so that the next turn still has it.
"""

import base64
import contextlib
import hashlib

_OMITTED_PREFIX = "berth+"


def sign_thinking(text: str, *, is_omitted: bool) -> str:
    """Return the signature of a block that has this reasoning, or that leaves it out."""
    if is_omitted:
        return _OMITTED_PREFIX + base64.b64encode(text.encode()).decode()
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def read_omitted_thinking(signature: str) -> str:
    """Return the reasoning that a signature carries. Another server's signature has none."""
    if signature.startswith(_OMITTED_PREFIX):
        with contextlib.suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_OMITTED_PREFIX)).decode()
    return ""
