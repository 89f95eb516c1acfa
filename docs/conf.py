"""Sphinx's settings for `make docs`."""

import importlib.metadata

project = html_title = "aiocoll"
release = importlib.metadata.version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_show_copyright = html_show_sourcelink = html_copy_source = False
myst_heading_anchors = 3  # As GitHub makes them, so that one link serves both.

default_role = "literal"
add_module_names = True
toc_object_entries_show_parents = "hide"
autodoc_member_order = "groupwise"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # The compiled methods have theirs only in stubs.
napoleon_custom_sections = [
    ("Keywords of every operation", "params_style"),
    ("Errors of every Work", "params_style"),
]


def compiled_signature(app, kind, name, thing, options, signature, returns):
    """`inspect` gives up on a compiled method with a default that is no literal, such as ANY."""
    if text := getattr(thing, "__text_signature__", None):
        return text.replace("$self, ", "").replace("$self", ""), None
    return None


def setup(app):
    app.connect("autodoc-process-signature", compiled_signature)
