"""Between daemons: a CURVE control link for claims, and TCP lanes for the bytes."""
