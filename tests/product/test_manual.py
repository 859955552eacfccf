"""The README, the docs, the example and the benchmarks run as they stand."""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
import sys

import frameworks
import pytest
from product.models import DIGITS, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def python(*arguments, cwd=None):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """A folder in which paths from the repository's root work, and which a page may write to."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_blocks_of_a_page_run_in_order(page, checkout):
    code = "".join(blocks(page, "python"))
    for name in re.findall(r"^import (keras|tensorflow|tf_keras|tensorrt_rtx|tvm)\b", code, re.MULTILINE):
        if importlib.util.find_spec(name) is None:
            frameworks.missing(name)
    # In a process of its own, since a page may register converters.
    (checkout / "page.py").write_text("\n".join([*blocks(page, "python"), "print('the end')"]))
    assert python("page.py", cwd=checkout).endswith("the end\n")


@pytest.mark.parametrize("name", ["README.md", "docs/cli.md"])
def test_commands_on_the_example_run_in_order(name, checkout):
    lines = [line for block in blocks(ROOT / name, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if re.match("rnnc .*reader", line)]
    assert commands
    for command in commands:
        assert python("-m", *command, cwd=checkout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!\w+:)([\w./-]+)(?:#[\w-]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_example_reads_its_samples():
    pairs = re.findall(r"read (\d+), written (\d+)", python(DIGITS / "read.py"))
    assert len(pairs) == 3
    assert all(read == written for read, written in pairs)


def test_the_comparison_checks_times_and_draws(tmp_path):
    options = ["--seconds", "0.01", "--json", "results.json", "--chart", "chart.png"]
    assert "keyword" in python(ROOT / "benchmarks" / "compare.py", "keyword", *options, cwd=tmp_path)
    result = json.loads((tmp_path / "results.json").read_text())["results"]["keyword"]
    assert {"rnnc", "PyTorch", "ONNX Runtime"} <= set(result["seconds"])
    assert result["errors"]["rnnc"] < 1e-4
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_lower_precision_is_raced(tmp_path):
    options = ["--seconds", "0.01", "--json", "results.json"]
    python(ROOT / "benchmarks" / "precision.py", "wide", *options, cwd=tmp_path)
    rows = json.loads((tmp_path / "results.json").read_text())["results"]["wide"]
    errors = {row["runtime"]: row["error"] for row in rows}
    assert "ONNX Runtime int8" in errors
    assert errors["rnnc float32"] < errors["rnnc float16"] < errors["rnnc int8"] < 0.1


def test_the_costs_are_measured(tmp_path):
    python(
        ROOT / "benchmarks" / "costs.py",
        "overhead",
        "--seconds",
        "0.01",
        "--json",
        "costs.json",
        cwd=tmp_path,
    )
    rows = json.loads((tmp_path / "costs.json").read_text())["results"]["overhead"]
    assert "engine(array)" in [row["call"] for row in rows]
