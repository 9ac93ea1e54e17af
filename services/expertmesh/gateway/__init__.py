"""The gateway: text and requests in, text out. Only `http`, `rpc` and `service` need a network stack."""
