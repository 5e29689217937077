"""A middleware that runs inside vLLM, so it imports nothing.

vLLM resets its cache only in development mode, which also opens routes such as /collective_rpc and /sleep.
Its --api-key guards none of them: only paths under /v1, /v2, /inference and /cohere.
"""

from collections.abc import Awaitable, Callable
from typing import Any

# The router counts a worker's data-parallel ranks in /metrics.
_FOR_THE_ROUTER = {"/health", "/metrics", "/v1/models", "/v1/completions", "/v1/chat/completions"}


class ControlFromThisNodeOnly:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] in _FOR_THE_ROUTER
        if is_open or scope["client"][0] == scope["server"][0]:
            await self.app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 403, "headers": []})
            await send({"type": "http.response.body", "body": b"This route answers only on its own node."})
