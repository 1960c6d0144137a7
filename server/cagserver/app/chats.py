"""The saved chats of people who sign in. Only its owner reaches one: no editor, and no operator."""

import asyncio
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from sqlalchemy import Connection

from cagserver.app.privacy import may_keep
from cagserver.app.retention.expiry import Expiry
from cagserver.auth.principals import Principal
from cagserver.errors import CagError, Forbidden, NotFound, TooLarge
from cagserver.records import chats
from cagserver.records.chats import Chat, ChatSummary, Owner
from cagserver.records.database import Records, without_the_cause

T = TypeVar("T")

LARGEST_CHAT = 2 << 20
_LONGEST_TITLE = 120
_UNSEARCHED = re.compile("[\0\u0300-\u036f]")
"""Accents, and the one character that SQL's text cannot hold."""


class SavedChats:
    def __init__(self, records: Records, expiry: Expiry) -> None:
        self._records, self._expiry = records, expiry

    async def find(self, principal: Principal, search: str) -> list[ChatSummary]:
        owner, words = _owner(principal), _folded(search).split()
        since = partial(self._expiry.chats_since, tenant=principal.current_tenant())
        return await self._transact(lambda c: chats.find(c, owner, since(c), words))

    async def read(self, principal: Principal, id: str) -> bytes:
        owner = _owner(principal)
        since = partial(self._expiry.chats_since, tenant=principal.current_tenant())
        if content := await self._transact(lambda c: chats.read(c, owner, since(c), id)):
            return content
        raise NotFound("This chat has been deleted.")

    async def save(
        self, principal: Principal, id: str, revision: int, texts: Sequence[str], content: bytes
    ) -> None:
        """`texts` are its questions and answers, in order. `content` is what `read` returns."""
        owner, tenant, text = _owner(principal), principal.current_tenant(), "\n".join(texts)
        if not tenant.settings.days_of_chats:
            raise Forbidden("This server keeps no chats. The operator can set chat_days.")
        if len(content) > LARGEST_CHAT:
            raise TooLarge(f"It is over {LARGEST_CHAT >> 20} MiB. Begin a new chat.")
        if not await may_keep(principal, text):
            raise Forbidden("It holds words that this server is set never to keep.")
        title = " ".join(texts[0].split())[:_LONGEST_TITLE]
        chat = Chat(id, revision, title, await asyncio.to_thread(_folded, text), content)
        principal.current_tenant()  # which may have been removed and erased meanwhile
        if not await self._transact(lambda c: chats.save(c, owner, chat)):
            message = "This chat has been changed elsewhere. Save it under a new id."
            raise CagError(message, status=409, code="chat_changed")

    async def delete(self, principal: Principal, id: str | None) -> None:
        await self._transact(partial(chats.delete, owner=_owner(principal), id=id))

    async def _transact(self, work: Callable[[Connection], T]) -> T:
        with without_the_cause():
            return await self._records.transact(work)


def _owner(principal: Principal) -> Owner:
    if principal.person is None:
        raise Forbidden("Chats are saved for people who sign in. A key may be shared by many.")
    return Owner(principal.current_tenant().name, principal.person.id)


def _folded(text: str) -> str:
    return _UNSEARCHED.sub("", unicodedata.normalize("NFKD", text).casefold())
