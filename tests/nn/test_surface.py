"""The public names of rnnc.nn and rnnc.tensor. A released line of surface.txt may only gain options."""

import inspect
import re
from pathlib import Path

import pytest

from rnnc import nn, tensor

DOCS = Path(__file__).parents[2] / "docs"
LISTED = Path(__file__).with_name("surface.txt").read_text().splitlines()
COMPILERS_OWN = {"known", "type", "value"}  # on tensors, and not public, as docs/tensor.md says


def spelled(name, item):
    """With its arguments and their defaults, if it is called."""
    if not callable(item) or item is tensor.Tensor:
        return name
    signature = inspect.signature(item)
    arguments = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    return f"{name}{inspect.Signature(arguments)}"


def members(kind):
    """What no public base of a class has, and `forward`, which says how a layer is called."""
    bases = [base for base in kind.__mro__[1:] if base.__name__ in (*nn.__all__, *tensor.__all__)]
    for name in dir(kind):
        is_public = not name.startswith("_") and name not in COMPILERS_OWN
        is_new = not any(hasattr(base, name) for base in bases)
        if is_public and (is_new or (name == "forward" and not issubclass(kind, nn.Cell))):
            yield name


def surface():
    for prefix, module in (("nn", nn), ("tensor", tensor)):
        for name in sorted(module.__all__):
            item = getattr(module, name)
            yield spelled(f"{prefix}.{name}", item)
            for member in members(item) if isinstance(item, type) else ():
                line = spelled(f"{prefix}.{name}.{member}", getattr(item, member))
                yield re.sub(r"\((self|model|x)(, /)?(, )?", "(", line, count=1)


@pytest.mark.parametrize("module", [nn, tensor])
def test_a_module_shows_only_what_it_exports(module):
    assert [name for name in dir(module) if not name.startswith("_")] == sorted(module.__all__)


def test_the_surface_is_as_listed():
    assert list(surface()) == LISTED


def test_the_manual_has_every_name_and_option():
    pages = [(DOCS / f"{name}.md").read_text() for name in ("cells", "training", "tensor")]
    prose = re.sub(r"^```.*?^```$", "", "".join(pages), flags=re.DOTALL | re.MULTILINE)
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose))))
    wanted = set()
    for line in LISTED:
        name, _, arguments = line.partition("(")
        wanted |= {name.rpartition(".")[2], *re.findall(r"(\w+)=", arguments)}
    assert sorted(wanted - quoted) == []
