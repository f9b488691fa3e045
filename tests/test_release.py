"""The package as it is installed, and the docs against the product."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import LEAK, ROOT, run

import kvforensics
from kvforensics.cli.app import app
from kvforensics.parsers.formats.columns import COLUMNS

README = (ROOT / "README.md").read_text()


def call(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The sources as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("kvforensics", "parsers", "replay"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "test", cwd=folder)
    return folder


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(way, repository, tmp_path):
    source = f"git+{repository.as_uri()}"
    if way == "wheel":  # built from the sdist
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", repository)
        [source] = (tmp_path / "dist").glob("*.whl")
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    call(sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python", "install", "--no-deps", source)
    [site] = (tmp_path / "env").glob("lib/*/site-packages")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["kvforensics"]
    # The dependencies are borrowed. A path listed in a .pth file does not bring the editable install with it.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = call(tmp_path / "env/bin/python", "-c", "import kvforensics; print(kvforensics.__file__)", cwd=tmp_path)
    assert where.startswith(str(site))
    for arguments, shown in (
        (["analyze"], "LEAK"),
        (["replay"], "reproduced: yes"),
        (["report", "-o", "r.html"], "Wrote"),
    ):
        command = [tmp_path / "env/bin/kvforensics", *arguments, LEAK]
        assert shown in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout


def examples():
    """Each `$ ` line of a console block, with the output shown under it."""
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        for block in re.findall(r"```console\n(.*?)```", page.read_text(), re.DOTALL):
            yield [example.partition("\n")[::2] for example in re.split(r"(?m)^\$ ", block)[1:]]


@pytest.mark.parametrize("block", list(examples()), ids=lambda block: block[0][0][:50])
def test_the_docs_examples_run_as_shown(block, tmp_path):
    (tmp_path / "fixtures").symlink_to(ROOT / "fixtures")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "COLUMNS": "80"}
    for command, shown in block:
        result = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert (result.stderr, result.returncode in (0, 1)) == ("", True)
        assert re.fullmatch("(?s:.*)".join(map(re.escape, re.split(r"(?m)^\.\.\.\n", shown))), result.stdout), (
            result.stdout
        )


def test_the_readmes_python_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1], {})
    assert capsys.readouterr().out.startswith("leak (16,)")


def test_every_command_and_column_is_documented():
    commands, formats = ((ROOT / "docs" / name).read_text() for name in ("commands.md", "formats.md"))
    for command in app.registered_commands:
        assert f"kvforensics {command.callback.__name__}" in commands
        assert re.search(r"Examples:\n( +kvforensics .*\n){2}\Z", run(command.callback.__name__, "--help").stdout)
    assert [name for name in COLUMNS if f"`{name}`" not in formats] == []


def test_results_hold_plain_strings():
    """A program may put them into polars, which takes an enum for a type of its own."""
    split = ROOT / "fixtures/stations/missing_batch.log"
    analysis, replay = kvforensics.analyze(LEAK), kvforensics.reproduce(LEAK, device="cpu")
    finding, difference = analysis.findings[0], kvforensics.diff(split).differences[0]
    words = [analysis.verdict, analysis.crash.cause, analysis.boots[0].verdict, replay.analysis.verdict]
    words += [finding.kind, finding.certainty, finding.evidence[0].role, difference.what, difference.certainty]
    words += [replay.replay.first_bad.role, kvforensics.history(LEAK, slot=16).events[0].role]
    assert {type(word) for word in words} == {str}
