import re
import shutil
from pathlib import Path

import pytest

collect_ignore = ["written"]  # test_real_bugs.py runs each on the release that it is for


@pytest.fixture
def renamed_fork(tmp_path):
    """A folder that holds the installed SGLang as the package `forked`."""
    import sglang

    def copy(source, target):
        if source.endswith(".py"):
            Path(target).write_bytes(re.sub(rb"\bsglang(?=[.\s\"'])", b"forked", Path(source).read_bytes()))
        else:
            Path(target).symlink_to(source)

    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(sglang.__file__).parent, tmp_path / "forked", copy_function=copy, ignore=ignored)
    return tmp_path
