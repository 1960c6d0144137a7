"""The saved chats of people who sign in. Only its owner reaches one: no editor, and no operator."""

import asyncio
import contextlib
import re
import time
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from cagserver.app.removals import Removals
from cagserver.auth.principals import Principal
from cagserver.auth.tenants import Tenants
from cagserver.cache.patterns import may_cache
from cagserver.errors import CagError, Forbidden, NotFound, TooLarge, Unavailable
from cagserver.prompt.question import Question
from cagserver.records import chats
from cagserver.records.chats import Chat, ChatSummary, Owner
from cagserver.records.database import Records

if TYPE_CHECKING:
    from sqlalchemy import Connection

T = TypeVar("T")

SWEEP_SECONDS = 300
LARGEST_CHAT = 2 << 20
_LONGEST_TITLE = 120
_DAY = 86_400
_UNSEARCHED = re.compile("[\0\u0300-\u036f]")
"""Accents, and the one character that SQL's text cannot hold."""


class ChatChanged(CagError):
    status = 409
    code = "chat_changed"


class SavedChats:
    def __init__(self, records: Records, tenants: Tenants, removed: Removals) -> None:
        self._records, self._tenants, self._removed = records, tenants, removed
        self._days_at_last_sweep: dict[str, float] = {}

    async def find(self, principal: Principal, search: str) -> list[ChatSummary]:
        owner, words = _owner(principal), _folded(search).split()
        since = await self._since(principal)
        return await self._transact(lambda c: chats.find(c, owner, since, words))

    async def read(self, principal: Principal, id: str) -> bytes:
        owner, since = _owner(principal), await self._since(principal)
        if content := await self._transact(lambda c: chats.read(c, owner, since, id)):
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
        options = tenant.settings.model_copy(update={"cache_allow": ()})
        if not await may_cache(options, Question(text), tenant.gate.threads):
            raise Forbidden("It holds words that this server is set never to keep.")
        title = " ".join(texts[0].split())[:_LONGEST_TITLE]
        chat = Chat(id, revision, title, await asyncio.to_thread(_folded, text), content)
        principal.current_tenant()  # which may have been removed and erased meanwhile
        if not await self._transact(lambda c: chats.save(c, owner, chat)):
            raise ChatChanged("This chat has been changed elsewhere. Save it under a new id.")

    async def delete(self, principal: Principal, id: str | None) -> None:
        await self._transact(partial(chats.delete, owner=_owner(principal), id=id))

    async def sweep(self) -> None:
        """A lower `chat_days` must be seen twice: the settings file may be only half saved."""
        earlier = self._days_at_last_sweep
        self._days_at_last_sweep = {t.name: t.settings.days_of_chats for t in self._tenants}
        with contextlib.suppress(Unavailable):  # which the eraser reports
            for name, days in self._days_at_last_sweep.items():
                if name in earlier:
                    await self._erase(name, time.time() - max(days, earlier[name]) * _DAY)

    async def _since(self, principal: Principal) -> float:
        tenant, hidden = principal.current_tenant(), await self._transact(self._removed.hidden)
        return max(time.time() - tenant.settings.days_of_chats * _DAY, hidden.get(tenant.name, 0))

    async def _transact(self, work: "Callable[[Connection], T]") -> T:
        try:
            return await self._records.transact(work)
        except Unavailable:  # whose cause names a path or a host
            raise Unavailable("The server's database does not answer.") from None

    async def _erase(self, tenant: str, before: float) -> None:
        await self._records.until_done(partial(chats.erase, tenant=tenant, before=before))


def _owner(principal: Principal) -> Owner:
    if principal.person is None:
        raise Forbidden("Chats are saved for people who sign in. A key may be shared by many.")
    return Owner(principal.current_tenant().name, principal.person.id)


def _folded(text: str) -> str:
    return _UNSEARCHED.sub("", unicodedata.normalize("NFKD", text).casefold())
