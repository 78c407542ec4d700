"""The status page. It is one HTML document, so it needs no other route that works without a key."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from starlette.responses import HTMLResponse, Response

_SCRIPTS = ("common.js", "status.js", "playground.js")


def build_page_response(status: int) -> Response:
    document, policy = _assemble_page()
    return HTMLResponse(document, status, {"Content-Security-Policy": policy})


@cache
def _assemble_page() -> tuple[str, str]:
    """Return the document, and a security policy that allows only its own script and style."""

    def read(name: str) -> str:
        return (files(__name__) / name).read_text("utf-8")

    def hash_source(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style, script = read("page.css"), "\n".join(map(read, _SCRIPTS))
    document = read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; style-src {hash_source(style)}; script-src {hash_source(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    return document, policy
