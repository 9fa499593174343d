"""Serves the live page, under a Content-Security-Policy that allows only its own script."""

import base64
import hashlib
import re
from importlib.resources import files

from starlette.responses import Response


def page(status: int = 200) -> Response:
    html = files("tailrace.service.http").joinpath("page.html").read_text(encoding="utf-8")

    def hash_directive(tag: str) -> str:
        blocks = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", html, re.DOTALL)
        digests = (base64.b64encode(hashlib.sha256(block.encode()).digest()) for block in blocks)
        return " ".join([f"{tag}-src", *(f"'sha256-{digest.decode()}'" for digest in digests)])

    denied = (f"{what} 'none'" for what in ("default-src", "base-uri", "frame-ancestors"))
    policy = "; ".join(
        [
            *denied,
            hash_directive("script"),
            hash_directive("style"),
            "connect-src 'self'",
            "img-src data:",
        ]
    )
    headers = {"content-security-policy": policy}
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    return Response(html, status, headers, "text/html")
