"""The Sphinx configuration of the manual. `make docs` builds it."""

project = "hybrid-search"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinxcontrib.katex",
]

myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 4

# Browsers render MathML themselves, so the pages need no fonts or stylesheets from a CDN.
katex_options = "output: 'mathml',"
katex_css_path = "katex-math.css"

# Docstrings put code in single backticks.
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints_format = "short"
napoleon_use_ivar = True

html_theme = "furo"
html_title = "hybrid-search"
html_show_copyright = False
