"""What the layout promises beyond import-linter's rules."""

import re

from support import ROOT

SOURCE = ROOT / "integrations/shiftplug"


def test_only_the_outer_layers_name_a_plugin_or_its_options():
    inner = SOURCE.glob("_*/**/*.py")
    code = {file: re.sub(r'""".*?"""', "", file.read_text(), flags=re.DOTALL) for file in inner}
    assert len(code) > 80
    assert [file for file in code if re.search(r"vdp|dc.fast|real_batch", code[file])] == []
