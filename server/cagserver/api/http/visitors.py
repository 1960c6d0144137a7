"""Who a public key's visitor is: the address that the request came from."""

import logging
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

log = logging.getLogger(__name__)

_WITH_PORT = re.compile(r"\[(.+)\](?::\d+)?|([\d.]+):\d+")


def visitor_of(
    peer: str, forwarded_for: Sequence[str], proxies: Sequence[IPv4Network | IPv6Network]
) -> str:
    """Each proxy adds its own caller at the end of `X-Forwarded-For`. So the header is read
    backwards, and only while it was written by a proxy that we trust."""
    if not forwarded_for or (address := _address(peer)) is None:
        return _visitor_at(peer)
    if not proxies and address.is_private:
        _warn_of_a_proxy()
    hops = ",".join(forwarded_for).split(",")
    while hops and any(address in network for network in proxies):
        if (earlier := _address(hop := hops.pop())) is None:
            break
        address, peer = earlier, hop
    return _visitor_at(peer)


@lru_cache(1024)
def _visitor_at(text: str) -> str:
    if (address := _address(text)) is None:
        return text
    # One household or machine has a whole /64.
    return str(address if address.version == 4 else IPv6Address(int(address) >> 64 << 64))


@lru_cache(1024)
def _address(text: str) -> IPv4Address | IPv6Address | None:
    text = text.strip()
    if found := _WITH_PORT.fullmatch(text):
        text = found[1] or found[2]
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


@cache
def _warn_of_a_proxy() -> None:
    log.warning(
        "A public key is used through a proxy, so all its visitors count as one. "
        "Put the proxy's address in trusted_proxies."
    )
