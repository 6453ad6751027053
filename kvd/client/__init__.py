"""The client library: `Client` and `AsyncClient`, over one core."""
