"""Fetching a pretrained model, from a mock of the Hugging Face hub on this machine."""

import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit

import pytest
import yaml

from tiny_runs import PRETRAINED, TEXT, files_in, write_gpt2

COMMIT = "1" * 40


class MockHub(http.server.BaseHTTPRequestHandler):
    """Serves the files of one model, under any name."""

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in (("Content-Length", len(body)), *headers):
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        name = unquote(path).partition("/resolve/")[2].partition("/")[2]
        tags = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if "/tree/" in path:
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": tags[file]} for file in files]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/models/"):
            info = {"id": "weaver/model", "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            self.answer(200, json.dumps(info).encode())
        elif name in self.server.gated:
            self.answer(401, headers=[("X-Error-Code", "GatedRepo")])
        elif name in files:
            self.server.fetched.add(name)
            self.answer(200, files[name], [("ETag", f'"{tags[name]}"'), ("X-Repo-Commit", COMMIT)])
        else:
            self.answer(404)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, offline, program):
    (tmp_path / "text.txt").write_text(TEXT)
    write_gpt2(tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.files, server.gated, server.fetched = files_in(tmp_path / "served"), set(), set()
        environment = {name: value for name, value in offline.items() if name != "HF_TOKEN"} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        settings = (*PRETRAINED, "model.pretrained=weaver/model")
        server.run = lambda *more, status: program(*settings, *more, env=environment, status=status)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}).start()
        yield server
        server.shutdown()


def test_a_model_is_fetched_once(hub):
    hub.run(status=0)
    assert hub.fetched == {"config.json", "generation_config.json", "tokenizer.json", "model.safetensors"}
    hub.fetched.clear()
    hub.run(status=0)
    assert not hub.fetched


def test_a_plan_and_a_refusal_for_memory_fetch_no_weights(hub):
    assert "nothing is recomputed" in hub.run("--plan", "data.sequence_length=null", status=0)
    assert "tokenizer.json" in hub.fetched
    huge = ("data.sequence_length=1024", "train.batch_size=1e6")
    assert "lower train.batch_size" in hub.run(*huge, status=1)
    assert "model.safetensors" not in hub.fetched
    hub.run("data.sequence_length=null", status=0)
    assert "model.safetensors" in hub.fetched


def test_added_tokens_and_further_templates_are_fetched_and_saved(hub, tmp_path):
    files = {"added_tokens.json": b"{}", "additional_chat_templates/tool_use.jinja": b"{{ tools }}"}
    hub.files |= files
    hub.run("train.output_dir=run", status=0)
    assert files.items() <= files_in(tmp_path / "run/model").items()


def test_a_printed_config_has_the_models_own_values_or_none(hub):
    hub.files["config.json"] = json.dumps({"model_type": "qwen3", "rope_theta": 777, "num_hidden_layers": 3}).encode()
    hub.gated = {"config.json"}
    unfetched = hub.run("--print-config", "model.attention.rotary.fraction=1", status=0)
    assert "fraction: 1" in unfetched and "theta" not in unfetched
    hub.gated = set()
    printed = hub.run("--print-config", status=0)
    config = yaml.safe_load(printed[printed.index("task: ") :])
    model = config["model"]
    assert (model["family"], model["layers"], model["attention"]["rotary"]["theta"]) == ("qwen3", 3, 777)
    assert config["data"]["prepared"] is None and hub.fetched == {"config.json"}


@pytest.mark.parametrize("gated", ["config.json", "model.safetensors"])
def test_a_gated_model_says_how_to_get_it(hub, gated):
    hub.gated = {gated}
    printed = hub.run(status=1)
    assert "log in" in printed and "accept its terms" in printed


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"model_type": "mamba"}, [], 'model_type is "mamba", but this task takes ["gpt2"'),
        ({"activation_function": "mish"}, [], 'activation_function is "mish"'),
        ({"quantization_config": {"bits": 4}}, [], "quantization_config is"),
        ({}, ["model.layers=3"], "the pretrained model has 1"),
    ],
)
def test_what_cannot_run_is_refused_from_config_json(hub, settings, arguments, message):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | settings).encode()
    assert message in hub.run(*arguments, status=1)
    assert hub.fetched == {"config.json"}


def test_a_model_without_a_tokenizer_is_refused_before_its_weights(hub):
    del hub.files["tokenizer.json"]
    assert "has no tokenizer.json" in hub.run(status=1)
    assert hub.fetched == {"config.json", "generation_config.json"}
