import json

import pytest

from cagserver.errors import CagError
from cagserver.models.files import ModelShape


def test_a_models_own_code_is_refused_without_a_question(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "n")
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CagError, match="custom code"):
        ModelShape.read(tmp_path)
    assert asked == []
