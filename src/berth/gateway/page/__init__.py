"""The status page. It is one document, so a server with a key needs no open route for it."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from starlette.responses import HTMLResponse, Response

_SCRIPTS = ("common.js", "status.js", "playground.js")


def front_page(status: int) -> Response:
    document, policy = _assembled()
    return HTMLResponse(document, status, {"Content-Security-Policy": policy})


@cache
def _assembled() -> tuple[str, str]:
    """With a policy under which nothing but its own script and style can run."""

    def read(name: str) -> str:
        return (files(__name__) / name).read_text("utf-8")

    def allowed(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style, script = read("page.css"), "\n".join(map(read, _SCRIPTS))
    document = read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; style-src {allowed(style)}; script-src {allowed(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    return document, policy
