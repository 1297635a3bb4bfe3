import re
import subprocess

import pytest
from helpers import ROOT

MAKEFILES = ["Makefile", "experiments/Makefile", "benchmarks/Makefile"]
FEATURES_AFTER_MAKE_3_81 = re.compile(
    r"\$\((file|let|intcmp|guile) |^\S+ *(!|::)=|&:|^define \S+ *\S*=|^(undefine|private) "
    r"|\.ONESHELL|\.RECIPEPREFIX|\.SHELLFLAGS|\.WAIT",
    re.MULTILINE,
)


def test_makefiles_avoid_features_that_macos_lacks():
    assert FEATURES_AFTER_MAKE_3_81.search("PYTHON ?= python$(file < .python-version)")
    for path in [*MAKEFILES, *ROOT.glob("experiments/*.mk")]:
        assert not FEATURES_AFTER_MAKE_3_81.search((ROOT / path).read_text("utf-8")), path


@pytest.mark.parametrize("makefile", MAKEFILES)
def test_every_target_in_help_can_be_planned(makefile):
    command = ["make", "--no-print-directory", "-C", ROOT, "-f", makefile]
    help_text = subprocess.check_output([*command, "help"], text=True)
    targets = re.findall(r"^  (\S+) ", help_text, re.MULTILINE)
    assert len(targets) >= 10
    subprocess.run([*command, "--dry-run", *targets], check=True, capture_output=True)
