"""Lets many clients that ask the same thing share one read of the log."""

import asyncio
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from fastapi import Response
from pydantic import TypeAdapter

_adapter = cache(TypeAdapter)


class SharedReads:
    """A request joins a read that has not begun yet, so no answer is older than its question."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, asyncio.Task[bytes]] = {}
        self._turn = asyncio.Lock()

    async def json(self, shape: Any, read: Callable[..., Any], *args: Hashable) -> bytes:
        """What `read(*args)` returns, with the fields of `shape`."""
        key = read, args

        async def in_turn() -> bytes:
            async with self._turn:
                del self._waiting[key]
                return await asyncio.to_thread(lambda: _adapter(shape).dump_json(read(*args)))

        if key not in self._waiting:
            self._waiting[key] = asyncio.create_task(in_turn())
        return await asyncio.shield(self._waiting[key])

    async def response(self, shape: Any, read: Callable[..., Any], *args: Hashable) -> Response:
        return Response(await self.json(shape, read, *args), media_type="application/json")
