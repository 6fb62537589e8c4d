"""Write docs/reference.md from the docstrings. `make reference` runs this."""

import inspect
import re
from pathlib import Path

import treetensor

SUBMODULES = ["func", "optim", "random", "estimators", "distributed"]
MODULES = [treetensor, *[getattr(treetensor, name) for name in SUBMODULES]]
INTRODUCTION = """# API reference

Every public name, from its docstring. `make reference` writes this page. The examples assume
`import torch`, `import treetensor as tt` and `from treetensor import func`.

`tt.NAMESPACE` is the `namespace=` under which optree knows all nodes.
"""


def public_objects():
    for module in MODULES:
        for name in module.__all__:
            if callable(getattr(module, name)):
                yield f"{module.__name__}.{name}", getattr(module, name)


def signature(obj):
    """The call without annotations, private parameters and `self`."""
    if inspect.isclass(obj):
        if "__init__" not in vars(obj) or getattr(obj, "_is_protocol", False):
            return ""
        obj = obj.__init__
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(obj).parameters.values()
        if parameter.name not in ("self", "cls") and not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def markdown(obj):
    text = re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", inspect.getdoc(obj), flags=re.M)
    # Google-style sections become paragraphs and Markdown lists.
    return re.sub(r"^(Args|Returns|Raises):((\n .+)+)", section, text, flags=re.M)


def section(match):
    title, text = match[1], match[2]
    if title == "Returns":
        return f"**Returns:** {' '.join(text.split())}"
    entries = re.sub(r"\n {8}", " ", text).lstrip("\n")
    entries = re.sub(r"^    ([\w*][\w*, ]*):", r"- `\1`:", entries, flags=re.M)
    return f"**{'Arguments' if title == 'Args' else title}:**\n\n{entries}"


def members(cls):
    for name, member in vars(cls).items():
        member = getattr(member, "__func__", member)
        text = " ".join((member.__doc__ or "").split(">>>")[0].split())
        text = re.sub(r"\b(Args|Returns|Raises):", r"*\1:*", text)
        lifted = text.startswith("`Tensor.")
        if name.startswith("_") or lifted or not text:
            continue
        if isinstance(member, property):
            yield f"- `.{name}`: {text}"
        elif inspect.isfunction(member):
            yield f"- `.{name}{signature(member)}`: {text}"


def reference():
    parts, current = [INTRODUCTION.strip()], None
    for path, obj in public_objects():
        module, name = path.rsplit(".", 1)
        if module != current:
            parts.append(f"## {(current := module)}")
        parts += [f"### `{name}{signature(obj)}`".replace("()`", "`"), markdown(obj)]
        if inspect.isclass(obj):
            parts.append("\n".join(members(obj)))
    return "\n\n".join(part for part in parts if part) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), "utf-8")
