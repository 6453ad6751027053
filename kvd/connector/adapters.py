"""Which weights a LoRA adapter has. Its name and path do not say, as its files may be replaced."""

from pathlib import Path

import psutil
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest

from kvd.connector.identity import files_digest

log = init_logger("vllm.kvd")


class Adapters:
    def __init__(self) -> None:
        self._started = psutil.Process().create_time()
        self._digests: dict[tuple[int, int], bytes] = {}
        self._warned: set[str] = set()

    def identity(self, adapter: LoRARequest | None) -> bytes | None:
        """None if it cannot be known, and the request must then keep away from the store.

        vLLM loads and reloads adapters when it likes. Only if the files are older than the engine is it
        sure to have what they hold now.
        """
        if adapter is None:
            return b""
        path = Path(adapter.lora_path).expanduser()
        try:
            files = sorted(path.glob("adapter_*"))
            changed = max(stat.st_ctime for each in (path, *files) for stat in (each.stat(), each.lstat()))
            if files and changed < self._started:
                where = path.stat().st_dev, path.stat().st_ino
                digest = self._digests.get(where) or files_digest(files).encode()
                return self._digests.setdefault(where, digest)
        except OSError:
            pass
        if adapter.lora_path not in self._warned:
            self._warned.add(adapter.lora_path)
            log.warning(
                "kvd's store skips the adapter %r: it is not a directory older than this engine", str(path)
            )
        return None
