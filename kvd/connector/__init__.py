"""The vLLM adapter, and the only part of kvd that imports vLLM."""

from kvd.connector.connector import KvdConnector

__all__ = ["KvdConnector"]
