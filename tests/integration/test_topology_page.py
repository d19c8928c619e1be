"""The page of `a5ctl topology --html`, opened from a file in a real browser."""

from dataclasses import replace

import pytest
from playwright.async_api import expect

from a5_operator.topology import builder, page
from a5_operator.topology.picture import PROBLEM_WORDS, USE_WORDS, Picture, Problem, ProblemKind
from a5_operator.topology.selection import Selection
from tests.support import browser
from tests.support.snapshots import Snapshot

NAME = "cce-production-ascend-pool-{}.cn-north-4.compute.internal"
MARKUP = """</script><img src=x onerror="alert(1)">'&amp;"""
NARROW = {"width": 400, "height": 700}
TIMEOUT_MS = 120_000  # These tests run at the lowest priority, beside the sandbox.

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def picture():
    cluster = Snapshot(12, rack_nodes=4)
    cluster.rename(NAME)
    cluster.job("train", [0, 1, 2])
    cluster.job("train-2", [4, 6, 10])
    cluster.job("train.jobset", [11])["spec"]["workload"] = {"kind": "JobSet", "name": "train"}
    cluster.job("eval", [5], range(4), namespace="other")
    cluster.job("big")
    cluster.fault(1, 3)
    cluster.suspect([8, 9])
    return builder.picture(cluster.items)


@pytest.fixture(scope="module")
async def tab():
    async with browser.chromium() as chromium:
        tab = await chromium.new_page()
        tab.set_default_timeout(TIMEOUT_MS)
        yield tab


@pytest.fixture
async def show(tab, tmp_path):
    """Opens a picture. A test fails if the script throws, breaks its policy or makes a request."""
    file, mishaps = tmp_path / "page.html", []

    def note(event):
        if getattr(event, "url", None) != file.as_uri():
            mishaps.append(event)

    async def show(whole, selection=None, size=None):
        selection = selection or Selection()
        part = selection.of(whole)
        file.write_text(page.render(part, "From a test", selection.describe(part, whole)), "utf-8")
        await tab.set_viewport_size(size or {"width": 1280, "height": 800})
        await tab.goto(file.as_uri())

    events = ("pageerror", "console", "request")
    for event in events:
        tab.on(event, note)
    yield show
    for event in events:
        tab.remove_listener(event, note)
    assert mishaps == []


async def highlighted(tab):
    return await tab.locator(".node").evaluate_all("all => all.flatMap((node, i) => node.matches('.dim') ? [] : i)")


async def rows(tab, name):
    return await tab.locator(f"#{name} > button:visible .grow").all_text_contents()


async def press(tab, *keys):
    """Returns the title of the details after each key."""
    titles = []
    for key in keys:
        await tab.keyboard.press(key)
        titles.append(await tab.evaluate("document.querySelector('#details h2')?.textContent"))
    return titles


async def test_a_search_highlights_what_has_that_name_or_else_what_contains_it(tab, show, picture):
    await show(picture)
    expected = {
        "train-2": [4, 6, 10],  # The job train has a pod of this name on node 2.
        " Team/Train ": [0, 1, 2],
        "train": [0, 1, 2, 11],
        "trainjob/train": [11],
        "train-1": [1],
        "..ascend-pool-1..": [1],
        "pool-1": [1, 10, 11],
        "8c084e00": [1],
        "0x8C084E00": [1],
        "network suspect": [8, 9],
        "big": [],
        "absent": [],
    }
    for text, nodes in expected.items():
        await tab.fill("#search", text)
        assert await highlighted(tab) == nodes, text


async def test_a_pod_with_a_share_is_found_and_its_npu_lists_the_holders(tab, show, picture):
    await show(picture)
    assert "shared" not in await tab.locator("#uses").text_content()
    cluster = Snapshot(3)
    cluster.share(1, {0: ["embed-a", MARKUP], 1: []})
    await show(builder.picture(cluster.items))
    assert "2 shared" in await tab.locator("#uses").text_content()
    for text in ("embed-a", "team/embed"):
        await tab.fill("#search", text)
        assert await highlighted(tab) == [1]
    assert (await tab.locator("#details .line").all_text_contents())[:2] == [
        f"npu-0 shared 2 of 4 shares in usepod team/embed-apod team/{MARKUP}",
        "npu-1 shared 0 of 4 shares in use",
    ]


async def test_an_exact_name_offers_the_partial_matches(tab, show, picture):
    await show(picture)
    await tab.fill("#search", "train-2")
    assert await rows(tab, "jobs") == ["team/train-2"]
    await tab.get_by_text("Show partial matches (1)").click()
    assert (await highlighted(tab), await rows(tab, "jobs")) == ([2, 4, 6, 10], ["team/train", "team/train-2"])


async def test_a_search_finds_a_problem_by_its_code_or_by_any_of_its_nodes(tab, show, picture):
    await show(picture)
    await tab.fill("#search", "8C084E00")
    assert await rows(tab, "problems") == [f"{NAME.format(1)} npu-3: 8C084E00 (SeparateNPU) Memory error."]
    assert await rows(tab, "jobs") == ["team/train"]
    await tab.fill("#search", NAME.format(9))
    assert await rows(tab, "problems") == [f"{NAME.format(9)} and 1 more UB: Probes are lost"]
    await expect(tab.locator("#problems-title")).to_have_text("Problems (1 of 2)")
    await press(tab, "Escape")
    await tab.get_by_text(f"{NAME.format(8)} and 1 more").click()
    await expect(tab.locator("#details")).to_contain_text(f"{NAME.format(8)} {NAME.format(9)}")


async def test_keys_step_through_the_highlighted_nodes(tab, show, picture):
    await show(picture)
    await tab.keyboard.type("/train-2")
    titles = await press(tab, "Enter", "Enter", "ArrowDown", "Enter", "Shift+Enter")
    assert titles == list(map(NAME.format, [4, 6, 10, 4, 10]))
    await expect(tab.get_by_role("status")).to_contain_text("Job team/train-2: 3 of 3 nodes")
    await tab.locator(".node.chosen").focus()
    assert await press(tab, "ArrowRight", "n", "p", "ArrowLeft") == list(map(NAME.format, [4, 6, 4, 10]))
    await expect(tab.locator(".node").nth(10)).to_be_focused()
    assert (await press(tab, "Control+ArrowLeft", "Escape")) == [NAME.format(10), None]
    assert await press(tab, "ArrowLeft", "ArrowUp") == list(map(NAME.format, [6, 5]))


async def test_each_list_and_the_map_is_one_stop_for_tab(tab, show, picture):
    await show(picture)
    await tab.get_by_role("button", name="2 network suspect").focus()
    assert (await press(tab, "Tab", "Tab", "ArrowDown", "ArrowDown", "Enter"))[-1] == "team/train-2"
    assert (await press(tab, "Tab", "Enter", "n"))[1:] == [NAME.format(4), NAME.format(6)]
    await tab.get_by_role("button", name="Close").press("Enter")
    await expect(tab.locator(".node").nth(6)).to_be_focused()


@pytest.mark.parametrize(("size", "scroller"), [(NARROW, "#sheet"), ({"width": 900, "height": 600}, "aside")])
async def test_the_details_cover_no_problem(tab, show, picture, size, scroller):
    await show(picture, size=size)
    for row in await tab.locator("#problems > button").all():
        await row.click()
        await expect(row).to_be_in_viewport(ratio=0.95)
        box, details = await tab.locator(scroller).bounding_box(), await tab.locator("#details").bounding_box()
        assert box["y"] + box["height"] <= details["y"] + 1
    assert await tab.evaluate("[document.documentElement, sheet].every((e) => e.scrollWidth <= innerWidth)")


async def test_a_filtered_page_says_so(tab, show, picture):
    await show(picture)
    await expect(tab.get_by_text("Filtered")).to_have_count(0)
    await show(picture, Selection(job="big"))
    await expect(tab.get_by_text("Filtered by --job big: 0 of 12 nodes and 1 of 5 jobs.")).to_be_visible()
    assert await tab.title() == "NPU topology (filtered)"
    assert await press(tab, "n", "/", "b", "Enter", "Escape") == [None] * 5
    await show(picture, Selection(namespace="other"))
    await tab.fill("#search", "train-2")
    assert await highlighted(tab) == [4, 6, 10]


async def test_a_second_search_starts_as_the_first_did(tab, show, picture):
    await show(picture)
    await press(tab, "/", "a", "Escape", "/", "b", "/", "c")
    await expect(tab.locator("#search")).to_have_value("b/c")


async def test_every_count_is_shown_even_if_it_is_zero(tab, show, picture):
    await show(picture, Selection(node=NAME.format(0)))
    uses = [f"{8 * (use == 'job')} {words}" for use, words in USE_WORDS.items() if use != "shared"]
    await expect(tab.locator("#uses button:visible")).to_have_text(uses)
    await expect(tab.locator("#troubles button:visible")).to_contain_text([f"0 {w}" for w in PROBLEM_WORDS.values()])


async def test_every_kind_of_problem_has_a_mark_and_a_count_that_finds_it(tab, show, picture):
    kinds = zip(picture.nodes, ProblemKind, strict=False)
    await show(Picture(tuple(replace(node, problems=(Problem(kind, "Why."),)) for node, kind in kinds), ()))
    for index, kind in enumerate(ProblemKind):
        await expect(tab.locator(".node > .mark").nth(index)).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
        await tab.locator("#troubles").get_by_text(f"1 {PROBLEM_WORDS[kind]}").press("Enter")
        assert await highlighted(tab) == [index]


async def test_long_names_differ_and_are_not_cut(tab, show, picture):
    await show(picture, size=NARROW)
    names = tab.locator(".node .name")
    assert await names.all_text_contents() == [f"..ascend-pool-{index}.." for index in range(12)]
    assert await names.evaluate_all("all => all.every((name) => name.scrollWidth <= name.clientWidth)")


async def test_a_step_brings_a_far_node_of_a_large_cluster_into_view(tab, show, picture):
    nodes = (
        replace(
            picture.nodes[1 if index in (3, 1000) else 3], name=f"n{index}", super_pod=index // 128, rack=index // 8
        )
        for index in range(1024)
    )
    await show(Picture(tuple(nodes), picture.jobs))
    await tab.fill("#search", "8C084E00")
    for _ in ("nodes", "NPUs"):
        for name in ("n3", "n1000"):
            await tab.get_by_label("Next highlighted node").press("Enter")
            await expect(tab.locator(f".node[aria-label^='{name} ']")).to_be_in_viewport()
        await tab.get_by_text("Show NPUs").press("Enter")
    await press(tab, "Escape")
    await tab.locator(".node").nth(127).focus()
    assert await press(tab, "ArrowDown", "ArrowUp") == ["n248", "n127"]  # From one super pod to the next, and back.


async def test_the_clusters_text_stays_text(tab, show):
    cluster = Snapshot(1)
    cluster.rename(MARKUP)
    cluster.job(MARKUP, [0])
    cluster.quarantine(0, 1, MARKUP)
    await show(builder.picture(cluster.items), Selection(job=MARKUP))
    await tab.locator(".node").hover()
    await expect(tab.get_by_role("tooltip")).to_contain_text(f"pod team/{MARKUP}-0")
    await tab.fill("#search", MARKUP)
    assert await press(tab, "Enter") == [MARKUP]
    await tab.locator("#details .link").first.click()
    await expect(tab.locator("#details h2")).to_have_text(f"team/{MARKUP}")
    assert await tab.locator("img").count() == 0


async def test_the_theme_follows_the_system_until_it_is_switched(tab, show, picture):
    await tab.emulate_media(color_scheme="dark")
    await show(picture)
    await expect(tab.locator("header")).to_have_css("background-color", "rgb(27, 32, 39)")
    await tab.get_by_text("Light / dark").click()
    await expect(tab.locator("header")).to_have_css("background-color", "rgb(255, 255, 255)")
