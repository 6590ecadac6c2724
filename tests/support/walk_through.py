"""The commands of the manual's walk-through, as its page has them."""

import re

from servers import ROOT


def commands(heading):
    """The shell blocks of the one section whose heading has these words."""
    sections = (ROOT / "docs" / "getting-started.md").read_text().split("\n## ")
    [section] = [each for each in sections if heading in each.partition("\n")[0]]
    return re.findall("```sh\n(.*?)```", section, re.DOTALL)
