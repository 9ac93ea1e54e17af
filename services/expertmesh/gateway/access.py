"""Who may call, and with how much, for HTTP and gRPC alike."""

import hmac

LARGEST_REQUEST_BYTES = 8 * 2**20
KEY_NEEDED = "this server needs its API key, sent as 'Authorization: Bearer KEY'"


def is_authorized(api_key: str | None, authorization: bytes) -> bool:
    scheme, _, token = authorization.partition(b" ")
    return api_key is None or (
        scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), api_key.encode())
    )
