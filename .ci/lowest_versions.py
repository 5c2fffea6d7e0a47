"""Prints pip constraints that hold each dependency at the lowest version that pyproject.toml admits."""

import re
import tomllib
from itertools import chain
from pathlib import Path

settings = tomllib.loads(Path("pyproject.toml").read_text())
project = settings["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if lowest := re.match(r"([\w.-]+)[^;]*?>=\s*([\w.]+)", requirement):
        print(f"{lowest[1]}=={lowest[2]}")
