import json
import os
import subprocess
from pathlib import Path

import vllm_support
from cagserver.prompt import system_text
from support.model import load_template, load_tokenizer

SCRIPT = """
import pathlib, shutil, sys, mistral_common
from cagserver.prompt import ChatTemplate, system_text
folder = pathlib.Path(sys.argv[1])
tekken = min(pathlib.Path(mistral_common.__file__).parent.glob("data/tekken*.json"))
shutil.copy(tekken, folder / "tekken.json")
print(list(ChatTemplate.load(folder).prefix(system_text("Be brief.", ()))))
"""


def test_a_model_with_a_tekken_file_keeps_its_template_beside_vllm(tmp_path, pytestconfig):
    python = Path(vllm_support.executable()).with_name("python")
    load_tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text(load_tokenizer().chat_template)
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    env = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath / "server")}
    run = subprocess.run([python, "-c", SCRIPT, tmp_path], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert tuple(json.loads(run.stdout)) == load_template().prefix(system_text("Be brief.", ()))
