"""Runs real coding agents and frameworks against a server whose model is scripted.

    python -m tests.support.loopback_only python -m tests.agents.real_clients BIN...

The `BIN` folders hold `claude`, `codex`, `opencode`, and a `python` that has openai-agents and
pydantic-ai. For each client it prints whether the task was done, and for each turn after the first
the share of the previous turn's tokens, prompt and answer, that came from the cache.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download

from ropeway import InferenceEngine
from tests.agents.scripted_agent import DONE, ScriptedAgent, cached_shares, recorded_results
from tests.support.http_server import serving
from tests.support.loopback_only import is_isolated
from tests.support.services import service_of

MODEL, KEY = "local", "dummy"
TASK = "Copy the word in secret.txt to copy.txt, and check the copy."
COMMANDS = ["cat secret.txt", "cp secret.txt copy.txt", "cat copy.txt"]
FRAMEWORKS = str(Path(__file__).with_name("framework_agents.py"))


def claude_code(url, home):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": MODEL,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    command = ["claude", "-p", TASK, "--allowedTools", "Bash"]
    return command, environment, [("Bash", {"command": each}) for each in COMMANDS]


def codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
        model = "{MODEL}"
        model_provider = "ropeway"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        [model_providers.ropeway]
        name = "Ropeway"
        base_url = "{url}/v1"
        env_key = "ROPEWAY_API_KEY"
    """)
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK]
    return command, {"ROPEWAY_API_KEY": KEY}, [("exec_command", {"cmd": c}) for c in COMMANDS]


def opencode(url, home):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
        "models": {MODEL: {"limit": {"context": 65536, "output": 8192}}},
    }
    config = {"model": f"ropeway/{MODEL}", "provider": {"ropeway": provider}}
    environment = {
        "OPENCODE_CONFIG_CONTENT": json.dumps(config | {"autoupdate": False, "share": "disabled"}),
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
        "npm_config_offline": "true",
    }
    calls = [("bash", {"command": each, "description": "A step"}) for each in COMMANDS]
    return ["opencode", "run", TASK], environment, calls


def framework(name):
    def client(url, home):
        calls = [("shell", {"command": each}) for each in COMMANDS]
        return ["python", FRAMEWORKS, name, url, MODEL, KEY, TASK], {}, calls

    return client


CLIENTS = {"claude-code": claude_code, "codex": codex, "opencode": opencode} | {
    name: framework(name)
    for name in (
        "openai-agents/responses",
        "openai-agents/chat",
        "pydantic-ai/responses",
        "pydantic-ai/chat",
        "pydantic-ai/messages",
    )
}


def run(name, path):
    vocabulary = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    model = ScriptedAgent(tokenizers.Tokenizer.from_file(vocabulary), 65536)
    with (
        InferenceEngine(model) as engine,
        serving(service_of(engine, [MODEL])) as url,
        tempfile.TemporaryDirectory() as folder,
    ):
        home, project = Path(folder, "home"), Path(folder, "project")
        home.mkdir()
        project.mkdir()
        (project / "secret.txt").write_text("funicular\n")
        command, environment, model.calls = CLIENTS[name](url, home)
        if not shutil.which(command[0], path=path):
            print(f"{name}: not installed")
            return False
        results = recorded_results(engine)
        ended = subprocess.run(
            command,
            env={"PATH": path, "HOME": str(home), "PWD": str(project), **environment},
            cwd=project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        turns = [each for each in results if "<tool_call>" in each.text or DONE in each.text]
        was_read = "funicular" in model.last_prompt and (project / "copy.txt").exists()
    if ended.returncode or DONE not in ended.stdout or not was_read or len(turns) < 2:
        print(f"{name}: failed\n{ended.stdout[-2000:]}\n{ended.stderr[-2000:]}")
        return False
    shares = cached_shares(turns)
    print(
        f"{name}: done in {len(turns)} turns from {turns[0].usage.prompt_tokens} tokens; cached",
        *(f"{share:.1%}" for share in shares),
    )
    return min(shares) >= 0.95


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", nargs="+")
    parser.add_argument("--client", action="append", choices=CLIENTS)
    arguments = parser.parse_args()
    if not is_isolated():
        sys.exit(
            "Run this under tests.support.loopback_only, where the clients reach nothing else."
        )
    path = os.pathsep.join([*arguments.bin, os.defpath])
    passed = [run(name, path) for name in arguments.client or CLIENTS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
