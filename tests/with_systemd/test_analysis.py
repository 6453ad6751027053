"""What systemd's own analysis says of the unit file."""

import re
import subprocess
import sys
from pathlib import Path

UNIT = Path(__file__).parents[2] / "systemd/kvd.service"


def test_systemd_finds_the_unit_clean_and_hardened(tmp_path):
    def analyze(*arguments):
        done = subprocess.run(["systemd-analyze", *arguments, unit], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/kvd/bin", str(Path(sys.executable).parent)))
    assert analyze("verify") == ""
    assert float(re.search(r"exposure level .*: ([\d.]+)", analyze("security", "--offline=true"))[1]) < 3
