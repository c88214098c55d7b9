"""Each public signature and docstring, as plain Markdown."""

import enum
import inspect
import re
import textwrap

import numpy as np

import jaxops

SECTIONS = {
    "Phases": "polar phasor phasor_sum rotate split Split to_polar abs2",
    "Sums over indices": "gather take_along_axis scatter_add segment_sum segment_mean segment_max "
    "segment_min segment_softmax gather_reduce Quantized",
    "Grids and non-uniform FFTs": "interpolate spread nufft1 nufft2",
    "Code that was not written for jaxops": "accelerate explain Sites Site",
    "Other vendor operators": "exp neg Shape FeatureShape",
    "Checking and planning a call": "validate Status StatusCode plan Plan",
}
_HEADINGS = r"^(Args|Returns|Raises|Attributes|Examples):\n"


def _default(value):
    return f"np.{np.dtype(value)}" if isinstance(value, type | np.dtype) else repr(value)


def _signature(name, function):
    """The signature without its annotations, which the docstring puts in words."""
    own = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in own]))
    for p in own:
        text = text.replace(f"{p.name}={p.default!r}", f"{p.name}={_default(p.default)}")
    lines = textwrap.fill(name + text, 96, subsequent_indent="    ", break_on_hyphens=False)
    return f"```python\n{lines}\n```"


def _section(heading, body):
    body = textwrap.dedent(body).strip()
    if heading == "Examples":
        return f"```pycon\n{body}\n```"
    if heading == "Returns":
        return f"**Returns:** {body}"
    items = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.MULTILINE).replace("\n    ", "\n  ")
    return f"**{heading.replace('Args', 'Arguments')}:**\n\n{items}"


def _docstring(thing):
    opening, *rest = re.split(_HEADINGS, inspect.cleandoc(thing.__doc__), flags=re.MULTILINE)
    text = "\n\n".join([opening.strip(), *map(_section, rest[::2], rest[1::2])])
    return re.sub(r"(?<!`)``(?!`)", "`", text)


def _members(name, kind):
    for member, value in vars(kind).items():
        if member.startswith("_") or member in getattr(kind, "_fields", ()):
            continue
        if isinstance(value, property) and value.__doc__:
            yield f"#### `{name}.{member}`\n\n{_docstring(value)}"
        elif inspect.isroutine(value) and value.__doc__:
            signature = _signature(f"{name}.{member}", getattr(kind, member))
            yield f"#### `{name}.{member}`\n\n{signature}\n\n{_docstring(value)}"


def _entry(name):
    thing = getattr(jaxops, name)
    if isinstance(thing, enum.EnumType):
        values = "\n".join(f"- `{member.name}` is {member.value}." for member in thing)
        return "\n\n".join([f"### `{name}`", _docstring(thing), values])
    members = _members(name, thing) if isinstance(thing, type) else ()
    is_made_by_users = not any(p.startswith("_") for p in inspect.signature(thing).parameters)
    signature = [_signature(name, thing)] if is_made_by_users else []
    return "\n\n".join([f"### `{name}`", *signature, _docstring(thing), *members])


def markdown():
    return "\n\n".join(
        "\n\n".join([f"## {title}", *map(_entry, names.split())])
        for title, names in SECTIONS.items()
    )
