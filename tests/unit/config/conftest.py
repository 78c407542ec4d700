import json

import pytest

from berth.config.serve_config import read_serve_config


@pytest.fixture
def read_file(tmp_path):
    """Write text, or data as JSON, to a file, and read it as a MODEL argument."""

    def read(content, name="file.yaml", encoding="utf-8", **options):
        text = content if isinstance(content, str) else json.dumps(content, indent="\t")
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_serve_config([str(tmp_path / name)], (), options)

    return read
