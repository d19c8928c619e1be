"""Writes docs/images/topology.png, the page of a simulated cluster. Run `.venv/bin/python -m hack.screenshot`."""

import asyncio
from pathlib import Path

from tests.support import browser
from tests.support.cli import a5ctl
from tests.support.snapshots import Snapshot

IMAGE = Path(__file__).parents[1] / "docs/images/topology.png"


def cluster() -> Snapshot:
    simulated = Snapshot(256)
    simulated.job("llama-70b", range(64), namespace="research")
    simulated.job("qwen-moe", range(64, 96), namespace="research")
    simulated.job("finetune", range(96, 112), namespace="speech")
    simulated.job("serve", range(128, 168), namespace="chat")
    simulated.job("eval", range(168, 176), range(4), namespace="chat")
    simulated.job("reward", range(176, 192), bound=False, namespace="research")
    simulated.job("ablation", namespace="research")
    simulated.fault(122, 3)
    simulated.quarantine(213, 5)
    simulated.suspect(range(232, 240))
    return simulated


async def main() -> None:
    page = a5ctl("topology", "--cluster", "-", "--html", stdin=cluster().encoded()).stdout.decode()
    async with browser.chromium() as chromium:
        tab = await chromium.new_page(viewport={"width": 1160, "height": 520})
        await tab.set_content(page)
        await tab.screenshot(path=IMAGE)


if __name__ == "__main__":
    asyncio.run(main())
