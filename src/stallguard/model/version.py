"""Our version, and the oldest version of each library that has been tried."""

import re

VERSION = "0.1.0"
OLDEST_FRAMEWORKS = {"lightning": "2.0", "pytorch_lightning": "2.0", "keras": "2.13"}
OLDEST = {**OLDEST_FRAMEWORKS, "wandb": "0.19.11"}


def is_too_old(library: str, version: str) -> bool:
    found, oldest = (tuple(map(int, re.findall(r"\d+", each))) for each in (version, OLDEST.get(library, "")))
    return () < found < oldest
