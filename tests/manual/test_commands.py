"""Follows each task page in the sandbox, as a reader would."""

import pytest

from tests.manual import pages
from tests.manual.terminal import Terminal
from tests.support import lab


def upgrades(page):
    run = (block for block in pages.blocks(page.read_text()) if not block.marked("not run"))
    return any("helm upgrade" in text for block in run for text in (block.text, *block.marked("given")))


# Chart values are not taken back, so the pages that set some go last.
PAGES = [pages.GETTING_STARTED, *sorted(pages.TASKS, key=upgrades)]
SLOW = ("claims", "dra", "health", "mindcluster", "network", "quotas", "repair", "sharing", "validate")


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.stem in SLOW)) for page in PAGES],
    ids=lambda page: f"{page.parent.name}-{page.stem}",
)
async def test_the_commands_run_and_print_what_the_page_shows(page, sandbox, env, tidy, tmp_path):
    if page != pages.GETTING_STARTED:  # It goes on from where the demo ends.
        await tidy()
    terminal = Terminal(sandbox, env, tmp_path)
    for block in pages.blocks(page.read_text()):
        await terminal.follow(block)
    lab.check_logs(sandbox)
