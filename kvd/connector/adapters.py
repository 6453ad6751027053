"""Which weights a LoRA adapter has. Its name and path do not say, as its files may be replaced."""

from contextlib import suppress
from pathlib import Path

from vllm.logger import init_logger
from vllm.lora.request import LoRARequest

from kvd.connector.identity import changed_since, files_digest

log = init_logger("vllm.kvd")


class Adapters:
    def __init__(self, started: float) -> None:
        self._started = started
        self._first_seen: dict[str, tuple[int, bytes]] = {}  # by path: its directory's inode, and the digest
        self._warned: set[str] = set()

    def identity(self, adapter: LoRARequest | None) -> bytes | None:
        """None if it cannot be known, and the request must then keep away from the store.

        vLLM loads and reloads adapters when it likes. Only if the files are older than the engine is it
        sure to have what they hold now.
        """
        if adapter is None:
            return b""
        with suppress(OSError, RuntimeError, ValueError):
            path = Path(adapter.lora_path).expanduser()
            files, inode = sorted(path.glob("adapter_*")), path.stat().st_ino
            if files and not changed_since(self._started, [path, *files]):
                if adapter.lora_path not in self._first_seen:
                    self._first_seen[adapter.lora_path] = inode, files_digest(files).encode()
                first_inode, digest = self._first_seen[adapter.lora_path]
                if inode == first_inode:  # else a directory above it was swapped
                    return digest
        if adapter.lora_path not in self._warned:
            self._warned.add(adapter.lora_path)
            log.warning(
                "kvd's store skips the adapter %r: it is not a directory older than this engine",
                adapter.lora_path,
            )
        return None
