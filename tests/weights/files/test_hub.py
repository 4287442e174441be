"""Against a stand-in hub on the loopback interface."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from command_line import assert_refused, headwise, in_this_process
from fake_trainer import no_report
from huggingface_hub import constants, hf_api

pytestmark = pytest.mark.slow

COMMITS = {"main": "a" * 40, "step10": "b" * 40}


def follow(env, monkeypatch):
    """The hub's client reads its environment once, when it is imported. No other host can be reached."""
    endpoint, look_up = env["HF_ENDPOINT"], socket.getaddrinfo

    def loopback_only(host, *more, **options):
        if host != "127.0.0.1":
            pytest.fail(f"{host} is not the stand-in hub")
        return look_up(host, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": env["HF_HUB_CACHE"],
        "HF_TOKEN_PATH": f"{env['HF_HOME']}/token",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    """`hub.run` runs a command in this process. `hub.start` gives it one, whose whole stderr is seen."""
    files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
    files |= {"pytorch_model.bin": b"unwanted", "modeling.py": b"unwanted"}

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            parts = self.path.split("?")[0].strip("/").split("/")
            api = parts[0] == "api"
            repo, rest = (parts[3], parts[4:]) if api else (parts[1], parts[2:])
            revision = rest[1] if rest else "main"
            commit = revision if len(revision) == 40 else server.commits.get(revision)
            wanted = "api" if api else f"{self.command} {rest[2]}"
            if server.failures.get(wanted):
                return server.failures[wanted].pop(), {"Retry-After": "0"}, b""
            if repo == "gated" and not api:
                return 401, {"X-Error-Code": "GatedRepo"}, b""
            if repo not in ("tiny", "gated"):
                return 401, {"X-Error-Code": "RepoNotFound"}, b""
            if commit is None:
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            if api:
                siblings = [{"rfilename": name, "size": server.sized and len(files[name])} for name in files]
                return (
                    200,
                    {},
                    json.dumps({"id": repo, "sha": commit, "siblings": siblings} | server.info).encode(),
                )
            server.asked.add(rest[2])
            body = files[rest[2]]
            if rest[2] == "model.safetensors" and commit in server.retrained:
                body = body[:-4] + bytes(4)  # its last weight is 0
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body

        def do_HEAD(self):
            status, headers, body = self.answer()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.files, server.commits = set(), files, dict(COMMITS)
    server.sized, server.info = None, {}  # whether files are listed with sizes, and what else is listed
    server.retrained = set()  # the commits that have other weights
    server.failures = {}  # by request, the statuses that it gets before it succeeds
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
    env |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    server.start = lambda *arguments: headwise(*arguments, env=env, cwd=tmp_path)
    server.run = lambda *arguments: in_this_process(*arguments, cwd=tmp_path)
    follow(env, monkeypatch)
    server.stop = lambda: (server.shutdown(), server.server_close())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with no_report():
        yield server
    server.stop()


def test_only_the_needed_files_are_fetched_and_they_serve_offline(hub, tmp_path):
    assert hub.run("inspect", "lab/tiny").returncode == 0
    assert hub.asked == {"config.json"}
    job = (
        "redundancy",
        "lab/tiny",
        "--revision",
        "step10",
        "--lengths",
        "1-2",
        "--site",
        "head",
        "--out",
        "out",
    )
    assert hub.run(*job).returncode == 0
    assert hub.asked == {"config.json", "tokenizer.json", "model.safetensors"}
    assert json.loads((tmp_path / "out" / "run.json").read_text())["model_revision"] == COMMITS["step10"]

    hub.stop()
    offline = hub.run(*job)
    assert offline.returncode == 0
    assert "No tokenizer_config.json is in the cache" in offline.stdout
    assert_refused(hub.start("redundancy", "lab/tiny"), "is not in the cache, and the hub cannot be reached")
    assert_refused(hub.run("inspect", "lab/other"), "the hub cannot be reached")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lab/nothing"], "unknown model 'lab/nothing'"),
        (["./no/such/folder"], "no such folder"),
        (["lab/gated"], "lab/gated is gated: accept its licence"),
        (["lab/tiny", "--revision", "step11"], "has no revision 'step11'"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_line(hub, arguments, message):
    run = hub.start if "gated" in message else hub.run
    assert_refused(run("inspect", *arguments), message)


SCORE = ("surprisal", "lab/tiny", "--texts", "a.txt", "--out", "out", "--overwrite")


@pytest.fixture
def one_text(tmp_path):
    (tmp_path / "a.txt").write_text("The ferry left.")


def test_a_rate_limit_is_waited_out_or_named(hub, one_text):
    hub.failures = {"api": [429] * 99}
    assert_refused(hub.start("inspect", "lab/tiny"), "the hub is limiting requests (HTTP 429")
    hub.failures = {request: [429] for request in ("api", "HEAD model.safetensors", "GET model.safetensors")}
    assert hub.run(*SCORE).returncode == 0
    assert not any(hub.failures.values())


def test_forbidden_weights_are_not_an_unknown_model(hub, one_text):
    hub.failures = {"HEAD model.safetensors": [403] * 99}
    assert_refused(
        hub.start(*SCORE), "lab/tiny exists, but the hub refuses its file model.safetensors (HTTP 403)"
    )


@pytest.mark.parametrize(("online", "commit"), [(("inspect", "lab/tiny"), "a"), (SCORE, "c")])
def test_a_cached_model_works_offline_after_a_commit_to_its_readme(hub, one_text, tmp_path, online, commit):
    assert hub.run(*SCORE).returncode == 0
    hub.files["README.md"], hub.commits["main"] = b"new", "c" * 40
    assert hub.run(*online).returncode == 0
    hub.stop()
    assert hub.run(*SCORE).returncode == 0
    assert json.loads((tmp_path / "out/run.json").read_text())["model_revision"] == commit * 40


def test_the_type_of_the_weights_comes_from_the_listing_before_the_config(hub):
    config = json.loads(hub.files["config.json"]) | {"torch_dtype": "bfloat16"}
    hub.files["config.json"] = json.dumps(config).encode()
    assert "in bfloat16 (a guess from the config)" in hub.run("inspect", "lab/tiny").stdout
    hub.sized = True
    assert "in float32\n" in hub.run("inspect", "lab/tiny").stdout
    hub.sized, hub.info = None, {"safetensors": {"parameters": {"F16": 900, "F32": 9}, "total": 909}}
    assert "in float16\n" in hub.run("inspect", "lab/tiny").stdout
    assert hub.asked == {"config.json"}


def test_track_measures_each_revision_of_a_model(hub, tmp_path):
    hub.commits["step2"], hub.retrained = "c" * 40, {"c" * 40}
    process = hub.run(
        "track", "lab/tiny@step10", "@step2", "--measures", "first_token", "--lengths", "4", "--out", "out"
    )
    assert process.returncode == 0, process.stderr
    rows = (tmp_path / "out/track.csv").read_text().splitlines()
    assert [row.split(",")[:2] for row in rows[1:]] == [["2", "lab/tiny@step2"], ["10", "lab/tiny@step10"]]
    assert {path.name for path in tmp_path.glob("cache/*/snapshots/*")} == {"b" * 40, "c" * 40}


def test_track_refuses_two_revisions_with_the_same_weights(hub):
    hub.commits["step2"] = "c" * 40
    done = hub.run("track", "lab/tiny@step10", "@step2", "--measures", "loss", "--lengths", "4")
    assert done.returncode == 2
    assert "lab/tiny@step2 and lab/tiny@step10 hold the same weights" in done.stderr


def test_track_measures_each_revision_in_the_order_of_its_step(hub, tmp_path):
    hub.commits["step2"], hub.retrained = "c" * 40, {"c" * 40}
    done = hub.run(
        "track", "lab/tiny@step10", "@step2", "--measures", "loss", "--lengths", "4", "--out", "out"
    )
    assert done.returncode == 0, done.stderr
    rows = (tmp_path / "out" / "track.csv").read_text().splitlines()[1:]
    assert [row.split(",")[:2] for row in rows] == [["2", "lab/tiny@step2"], ["10", "lab/tiny@step10"]]
    fetched = {path.parent.name for path in (tmp_path / "cache").glob("*/snapshots/*/model.safetensors")}
    assert fetched == {"b" * 40, "c" * 40}
