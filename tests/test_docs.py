"""Every Python block in the docs runs, and every relative link leads somewhere."""

import json
import re
import textwrap
from pathlib import Path

import jax
import pytest

from tests.engine import tiny
from tests.engine.plain_dflash import DRAFTERS
from tests.engine.processes import QUICK_CODEGEN
from tpu_spec.sampler.backends import choice

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/*.md")]
FENCE = re.compile(r"^( *)(```|~~~)(.*)\n((?s:.*?))^\1\2$", re.MULTILINE)
OTHER_LANGUAGES = {"sh", "json", "text", "mermaid"}
NEEDS_CUDA = "# Needs a CUDA device.\n"


def name_of(page):
    return str(page.relative_to(ROOT))


def python_blocks(page, *, needs_cuda=False):
    """Blank lines come before each, so that a traceback has the page's line numbers."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, block.start(4)) + textwrap.dedent(block[4])
        for block in FENCE.finditer(text)
        if block[3] == "python" and block[4].startswith(NEEDS_CUDA) == needs_cuda
    ]


def run(page, blocks):
    """A block may use what the page's earlier blocks have defined."""
    names = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, page, "exec"), names)


@pytest.fixture(scope="module")
def tiny_checkpoints(tmp_path_factory):
    """A folder in which the names that the docs load are tiny random checkpoints."""
    folder = tmp_path_factory.mktemp("docs")
    model = tiny.write_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": tiny.CHAT_TEMPLATE}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))  # as `transformers` reads it
    config, tensors = tiny.eagle3_head("layers.0")
    tiny.save(folder / "examples/smollm2-135m-eagle3", tiny.in_speculators_format(config), tensors)
    DRAFTERS["speculators, DSpark"].save(folder / "my-dspark")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if python_blocks(x)], ids=name_of)
def test_the_python_blocks_run(page, tiny_checkpoints, monkeypatch):
    blocks = python_blocks(page)
    for package in ("torch", "transformers", "llguidance", "tunix"):
        if any(re.search(rf"^(from|import) \S*\b{package}\b", block, re.MULTILINE) for block in blocks):
            pytest.importorskip(package)
    if jax.default_backend() == "cpu":
        compile_lowered = jax.stages.Lowered.compile
        monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: compile_lowered(self, QUICK_CODEGEN))
    # The sampler takes most of a program's compile time. The reference needs none, and has the same results.
    choose = choice.choose
    monkeypatch.setattr(choice, "choose", lambda name, *rest: choose(name or "reference", *rest))
    monkeypatch.chdir(tiny_checkpoints)
    run(page, blocks)


@pytest.mark.gpu
@pytest.mark.parametrize("page", [x for x in PAGES if python_blocks(x, needs_cuda=True)], ids=name_of)
def test_the_blocks_that_need_cuda_run(page):
    run(page, python_blocks(page, needs_cuda=True))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_block_escapes_by_its_label(page):
    text = page.read_text()
    assert {block[3] for block in FENCE.finditer(text)} <= {"python", *OTHER_LANGUAGES}
    assert "```" not in FENCE.sub("", text)
    assert all('"cuda"' in block for block in python_blocks(page, needs_cuda=True))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_and_their_anchors_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    prose = re.sub(r"`[^`]*`", "code", FENCE.sub("", page.read_text()))
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose)
    assert [link for link in links if not resolves(link)] == []
