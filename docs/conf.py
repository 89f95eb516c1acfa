"""Sphinx's settings for `make docs`."""

import importlib.metadata

import aiocoll

project = html_title = "aiocoll"
release = importlib.metadata.version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_show_copyright = html_show_sourcelink = html_copy_source = False
myst_heading_anchors = 3  # As GitHub makes them, so that one link serves both.

smartquotes = False  # Docstrings quote Python's strings.
default_role = "literal"
toc_object_entries_show_parents = "hide"
autodoc_member_order = "groupwise"
autodoc_typehints = "none"  # The compiled methods have theirs only in stubs.
napoleon_custom_sections = [
    ("Keywords of every operation", "params_style"),
    ("Errors of every Work", "params_style"),
]


def member(owner, name, *default):
    """`inspect` cannot read a compiled method's default of ANY, so a function stands in for it."""
    found = getattr(owner, name, *default)
    if "=ANY" not in (signature := getattr(found, "__text_signature__", None) or ""):
        return found
    function = eval(f"lambda {signature.strip('($)')}: None", {"ANY": aiocoll.ANY})
    function.__name__, function.__doc__ = name, found.__doc__
    return function


def setup(app):
    app.add_autodoc_attrgetter(type, member)
