import re
from pathlib import Path


def test_the_client_example_runs(daemon, monkeypatch):
    monkeypatch.setenv("KVD_RUNTIME_DIR", str(daemon.runtime_dir))
    manual = (Path(__file__).parent.parent / "docs/client.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    assert names["held"] == 2
