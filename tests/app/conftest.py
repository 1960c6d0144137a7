import json
import shutil

import pytest

from cagserver.settings import load_settings
from support.model import tiny_folder
from support.servers import write_files


@pytest.fixture
def settings_with(tmp_path):
    write_files(tmp_path, {"cag.toml": "", "kb/leave.md": "Staff have 25 days of leave."})
    return lambda **flags: load_settings(
        {"config": tmp_path / "cag.toml", "kb": [tmp_path / "kb"], **flags}
    )


@pytest.fixture
def model_with(tmp_path):
    def write(config):
        folder = tmp_path / "model"
        folder.mkdir()
        for path in tiny_folder().glob("tokenizer*"):
            shutil.copy(path, folder)
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    return write
