"""The saved chats of people who sign in. Only its owner reaches one: no editor, and no operator."""

import asyncio
import re
import unicodedata
from functools import partial

from cagserver.app.privacy import may_keep
from cagserver.app.service import Service
from cagserver.auth.principals import Principal
from cagserver.errors import CagError, Forbidden, NotFound, TooLarge
from cagserver.records import chats
from cagserver.records.chats import Chat, ChatSummary, Owner

LARGEST_CHAT = 2 << 20
_LONGEST_TITLE = 120
_UNSEARCHED = re.compile("[\0\u0300-\u036f]")
"""Accents, and the one character that SQL's text cannot hold."""


async def find(service: Service, principal: Principal, search: str) -> list[ChatSummary]:
    owner, words = _owner(principal), _folded(search).split()
    since = partial(service.running().expiry.chats_since, tenant=principal.current_tenant())
    return await service.records.transact(lambda c: chats.find(c, owner, since(c), words))


async def read(service: Service, principal: Principal, id: str) -> bytes:
    owner = _owner(principal)
    since = partial(service.running().expiry.chats_since, tenant=principal.current_tenant())
    if content := await service.records.transact(lambda c: chats.read(c, owner, since(c), id)):
        return content
    raise NotFound("This chat has been deleted.")


async def save(
    service: Service, principal: Principal, id: str, revision: int, texts: list[str], content: bytes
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
    if not await service.records.transact(lambda c: chats.save(c, owner, chat)):
        message = "This chat has been changed elsewhere. Save it under a new id."
        raise CagError(message, status=409, code="chat_changed")


async def delete(service: Service, principal: Principal, id: str | None) -> None:
    await service.records.transact(partial(chats.delete, owner=_owner(principal), id=id))


def _owner(principal: Principal) -> Owner:
    if principal.person is None:
        raise Forbidden("Chats are saved for people who sign in. A key may be shared by many.")
    return Owner(principal.current_tenant().name, principal.person.id)


def _folded(text: str) -> str:
    return _UNSEARCHED.sub("", unicodedata.normalize("NFKD", text).casefold())
