"""What record.py got from release 0.1, which is commit dacf1b1."""

import json
from pathlib import Path

FOLDER = Path(__file__).with_name("0.1")
CAPTIONS = json.loads((FOLDER / "captions.json").read_bytes())
INTERFACE = json.loads((FOLDER / "interface.json").read_bytes())
