"""The manual is true: its examples run, its links lead somewhere, and its reference matches the code."""

import inspect
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import fastreg
from fastreg import cli
from fastreg.nn.standin import is_stand_in, stock_class
from fastreg.pipeline.recipes import RECIPES, flag

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read(path):
    return path.read_text(encoding="utf-8")


def blocks(page, *languages):
    return [body for language, body in FENCE.findall(read(PAGES[page])) if language in languages]


def prose(path):
    return FENCE.sub("", read(path))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    """A page's Python blocks run in order, in one namespace, and print its `output` blocks."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/stored/0.2.0", "runs/train-1")  # as `fastreg train` leaves it
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page, "python"), 1):
        exec(compile(block, f"{page}, example {number}", "exec"), names)
    torch.compiler.reset()  # Dynamo's recompile limit is shared with later tests
    printed = capsys.readouterr().out
    assert [block for block in blocks(page, "output") if block not in printed] == [], printed

    if page == "regularizers.md":
        images, labels = names["validation"]
        assert (names["model"].eval()(images / 255).argmax(1) == labels).float().mean() > 0.7
    if page == "pipeline.md":
        assert len(names["names"]) == 4 and set(names["names"]) <= {"0", "1", "2"}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_lead_somewhere_and_the_readme_reaches_every_page():
    broken, reached = [], {PAGES["README.md"]}
    for page, path in PAGES.items():
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(path)):
            name, _, anchor = link.partition("#")
            target = (path.parent / name).resolve() if name else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page, link))
            if page == "README.md":
                reached.add(target)
    assert broken == []
    assert set(PAGES.values()) <= reached


def command_lines():
    """The arguments of each `fastreg ...` in a shell block or a code span."""
    for page, path in PAGES.items():
        lines = "".join(blocks(page, "", "sh", "bash")).splitlines() + re.findall(r"`([^`]+)`", prose(path))
        for line in lines:
            if found := re.search(r"(?:^|&& |-m )fastreg ([a-z].*)", line, re.DOTALL):
                yield found[1].partition("#")[0].strip()


@pytest.mark.parametrize("line", sorted(set(command_lines())))
def test_a_command_line_parses(line):
    assert cli.parse(shlex.split(line)).command == line.split()[0]


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_flag_is_documented(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    flags = set(re.findall(r"\[(--[\w-]+)", capsys.readouterr().out))
    page = {"bench": "api.md", "check": "api.md", "tune": "tuning.md", "ablate": "tuning.md"}.get(
        command, "pipeline.md"
    )
    assert ("--device" in flags) == (command != "export")
    assert flags <= set(re.findall(r"--[\w-]+", read(PAGES[page])))


def test_the_table_of_flags_is_the_recipes():
    def shown(value):
        return value if isinstance(value, str) else {"True": "on", "False": "off"}.get(str(value), f"{value:g}")

    page = read(PAGES["pipeline.md"])
    for name in asdict(RECIPES["reference"]):
        assert f"| `{flag(name)}` | {' | '.join(shown(getattr(each, name)) for each in RECIPES.values())} |" in page


def signature(function):
    """Without annotations or `self`."""
    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))
    return re.sub(r"<function (\w+) at 0x\w+>", r"F.\1", text)


def declarations(name, value):
    """The lines that the reference has to have for a public name."""
    if inspect.isclass(value) and issubclass(value, Exception):
        yield name
    elif inspect.isclass(value) and is_stand_in(value):
        assert signature(value.__init__) == signature(stock_class(value).__init__)
        yield f"{name}(...)"
    else:
        yield name + signature(value)
    for method in dir(value) if inspect.isclass(value) else ():
        member = getattr(value, method)
        # A layer's forward takes just its input, and only EarlyStopping calls a criterion's `met`.
        obvious = method in ("extra_repr", "met") or (method == "forward" and name.startswith("nn."))
        if is_ours(member) and not method.startswith("_") and not obvious:
            yield f"{name}.{method}{signature(member)}"


def is_ours(value):
    return callable(value) and str(getattr(value, "__module__", None)).startswith("fastreg.")


def test_the_reference_has_every_public_signature_and_no_other():
    modules = {"fastreg": fastreg, "nn": fastreg.nn, "F": fastreg.nn.functional, "augment": fastreg.augment}
    public = {
        f"{prefix}.{name}": getattr(module, name) for prefix, module in modules.items() for name in module.__all__
    }
    for name in set(fastreg.training.__all__) - set(fastreg.__all__):
        public[f"training.{name}"] = getattr(fastreg.training, name)
    expected = {line for name, value in public.items() if is_ours(value) for line in declarations(name, value)}
    assert set(re.sub(r"\n +", " ", "".join(blocks("api.md", "text"))).splitlines()) - {""} == expected


def test_the_reference_explains_every_augmentation_option_and_environment_variable():
    sources = "".join(read(path) for folder in ("fastreg", "kernels") for path in (ROOT / folder).rglob("*.py"))
    variables = set(re.findall(r"FASTREG_\w+", sources))
    explained = set(re.findall(r"`(\w+)[`=]", prose(PAGES["api.md"])))
    assert variables == {name for name in explained if name.startswith("FASTREG_")}
    assert set(inspect.signature(fastreg.augment.ImageAugment).parameters) <= explained
