"""A short, seeded run of the fuzzer. It has a process of its own, with its own caps on memory and time."""

import re
import subprocess
import sys

from tests.conftest import ROOT


def test_damaged_input_is_taken_or_refused_with_a_message():
    command = [sys.executable, ROOT / "scripts/fuzz.py", "--cases", "25"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall("25 cases, 0 findings", result.stdout)) == 15
