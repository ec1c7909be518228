"""What record.py got from release 0.1, which is commit dacf1b1, and record_07df5d4.py from that later commit."""

import json
from pathlib import Path

import pytest

FOLDER, LATER_FOLDER = Path(__file__).with_name("0.1"), Path(__file__).with_name("07df5d4")
CAPTIONS, LATER_CAPTIONS = (json.loads((each / "captions.json").read_bytes()) for each in (FOLDER, LATER_FOLDER))
INTERFACE, LATER_INTERFACE = (json.loads((each / "interface.json").read_bytes()) for each in (FOLDER, LATER_FOLDER))


def assert_holds(new, old, where=""):
    """`new` may have more keys. Numbers may differ as they do between kinds of CPU."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), where
        for key, value in old.items():
            assert_holds(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, (ours, theirs) in enumerate(zip(new, old, strict=True)):
            assert_holds(ours, theirs, f"{where}[{index}]")
    else:
        assert new == (pytest.approx(old, abs=5e-4) if isinstance(old, float) else old), where
