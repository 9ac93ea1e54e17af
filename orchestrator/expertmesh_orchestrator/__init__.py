"""The control plane: it places, starts and watches the services, and is never on a token's path."""
