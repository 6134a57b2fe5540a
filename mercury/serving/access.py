"""Who may call the server: the API key, and the checks that keep other sites' pages out.

Any page that the user visits can make the browser call a server on this machine. Such a call names
the page's site in `Origin`. If that site points its own DNS name at this machine (DNS rebinding),
the call seems to be same-origin, but it then names the site in `Host`.
"""

import dataclasses
import hmac
import ipaddress
import re
from collections.abc import Mapping
from typing import Self

from starlette.exceptions import HTTPException

from mercury.errors import MercuryError

ANY_ORIGIN = "*"
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(?P<host>[^/?#@*\s]+)")
_PORT = re.compile(r":\d*\Z")
# The second is the name under which a container of Docker Desktop reaches its host.
_LOCAL_NAMES = "localhost", "host.docker.internal"
_MAX_QUOTED_LENGTH = 80


@dataclasses.dataclass(frozen=True)
class Access:
    """The rules for the routes that are not open to all."""

    api_key: str | None = None
    origins: tuple[str, ...] = ()  # as browsers write them
    # A server on a loopback address knows its own names. Any other may be reached under many.
    checks_host: bool = False

    @classmethod
    def of(cls, api_key: str | None, allowed_origins: tuple[str, ...], address: str) -> Self:
        """Return the rules of a server that listens on the IP `address`."""
        origins = tuple(origin.lower().removesuffix("/") for origin in allowed_origins)
        for origin in origins:
            if origin != ANY_ORIGIN and not _ORIGIN.fullmatch(origin):
                raise MercuryError(
                    f"allowed_origins takes '*', or origins such as https://chat.example:3000,"
                    f" got '{origin}'"
                )
        return cls(api_key, origins, ipaddress.ip_address(address).is_loopback)

    def check(self, headers: Mapping[str, str]) -> None:
        """Raise a 403 or a 401 unless a call with these headers may be answered."""
        if ANY_ORIGIN not in self.origins:
            self._check_host(headers.get("host", "localhost").lower())
            self._check_origin(headers)
        if self.api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key_matches = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
        if scheme.lower() != "bearer" or not key_matches:
            problem = "the API key is wrong" if key else "send the API key as a bearer token"
            raise HTTPException(401, problem, {"www-authenticate": "Bearer"})

    def _check_host(self, host: str) -> None:
        name = _PORT.sub("", host)
        allowed = (_PORT.sub("", _host_of(origin)) for origin in self.origins)
        if self.checks_host and not _is_this_machine(name) and name not in allowed:
            raise HTTPException(
                403,
                f"this server does not answer to the name '{name[:_MAX_QUOTED_LENGTH]}';"
                " its owner can add that site to allowed_origins",
            )

    def _check_origin(self, headers: Mapping[str, str]) -> None:
        origin, site = headers.get("origin", "").lower(), headers.get("sec-fetch-site")
        # A browser's own verdict comes first, since a proxy may have rewritten `Host`.
        if site is not None:
            is_own = site in ("same-origin", "none")
        else:
            is_own = not origin or _host_of(origin) == headers.get("host", "").lower()
        if not is_own and origin not in self.origins:
            raise HTTPException(
                403,
                "pages of other origins may not call this server;"
                " its owner can add one to allowed_origins",
            )


def _host_of(origin: str) -> str:
    """Return the name and any port of an origin. An opaque one, which is "null", has neither."""
    match = _ORIGIN.fullmatch(origin)
    return match["host"] if match else origin


def _is_this_machine(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return name in _LOCAL_NAMES or name.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
