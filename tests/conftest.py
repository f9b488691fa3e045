import pytest

import kvforensics


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a new file."""

    def write(content, name="boot.log"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def analyze(write):
    return lambda text: kvforensics.analyze(write(text))
