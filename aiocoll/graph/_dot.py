"""Draws a plan in Graphviz's DOT language."""

from aiocoll.graph._plan import Plan
from aiocoll.graph._steps import Kind

_SHAPES = {
    Kind.FUNCTION: "shape=box",
    Kind.COROUTINE: "shape=box, style=rounded",
    Kind.COMMUNICATION: "shape=hexagon",
    Kind.BARRIER: "shape=box, style=dashed",
}
# Graphviz expands backslash sequences and HTML entities even inside quotes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_LONGEST_TEXT = 1000  # Graphviz refuses a quoted string of 16 KiB.


def _quoted(text: str) -> str:
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    if len(shown) > _LONGEST_TEXT:
        shown = shown[:_LONGEST_TEXT] + "..."
    return f'"{shown.translate(_ESCAPES)}"'


def to_dot(plan: Plan, title: str | None) -> str:
    lines = [] if title is None else [f"label={_quoted(title)}"]
    origins: dict[int, str] = {}  # The node that last gave each slot its contents.
    for name, slot in plan.input_slots.items():
        origins[slot] = f"input{slot}"
        lines.append(f"input{slot} [label={_quoted(name)}, shape=plaintext]")
    for index, step in enumerate(plan.steps):
        lines.append(f"step{index} [label={_quoted(step.name)}, {_SHAPES[step.kind]}]")
        carried: dict[str, list[str]] = {f"step{each}": [] for each in plan.predecessors[index]}
        for slot in dict.fromkeys(plan.arguments[index]):
            carried.setdefault(origins[slot], []).append(plan.slot_names[slot])
        for origin, names in carried.items():
            look = f"label={_quoted(', '.join(names))}" if names else "style=dashed"
            lines.append(f"{origin} -> step{index} [{look}]")
        changed = (*plan.arguments[index][len(step.reads) :], *plan.results[index])
        origins |= dict.fromkeys(changed, f"step{index}")
    return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"
