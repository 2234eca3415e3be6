"""The token that a request needs to read job data.

The token is never put in a cookie. Browsers send a host's cookies to all of its ports, so any other
user's server on the same login node would receive the cookie.
"""

import hmac
import secrets

REFUSAL = (
    b"This dashboard needs a token. Open the URL with ?token=... that `resilient dashboard` "
    b"printed when it started.\n"
)


def new_token() -> str:
    return secrets.token_hex(24)


def has_token(token: str, *, parameter: str, authorization: str) -> bool:
    """Whether a request's `token` parameter or its Authorization header carries `token`."""
    scheme, _, credentials = authorization.partition(" ")
    bearer = credentials.strip() if scheme.lower() == "bearer" else ""
    # Compare bytes, because `compare_digest` raises on a string that is not ASCII.
    return any(hmac.compare_digest(given.encode(), token.encode()) for given in (parameter, bearer))
