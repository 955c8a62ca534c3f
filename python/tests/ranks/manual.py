"""Runs the snippets of docs/sharding.md. Usage, under torchrun: manual.py gloo cpu FOLDER"""

import os
import re
from pathlib import Path

import torch.distributed as dist
from harness import FOLDER, reporting

MANUAL = Path(__file__).resolve().parents[3] / "docs/sharding.md"

names = {}
os.chdir(FOLDER)
with reporting("the_snippets"):
    exec("".join(re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.M | re.S)), names)
    assert len(names["bags"].tables["item"]) > 0
dist.destroy_process_group()
