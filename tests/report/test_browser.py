"""The page in Chromium. Opening one takes a while, so the tests of a width share a tab."""

import shutil

import pytest

from sweep.cli.main import main
from sweep.report.write import write_reports
from tests.report.histories import noisy_points, save_nights
from tests.report.runs import HOSTILE, KINDS_OF_RUN, LAYOUTS, grid, gsm8k, point, repeats, save, schedule

pytestmark = pytest.mark.browser

WIDTHS = {"desktop": 1400, "phone": 360}


@pytest.fixture(scope="module")
def tab():
    """Any page that logs an error or asks for anything but itself fails the module."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        page.set_default_timeout(15_000)
        errors, requests = [], []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        assert errors == []
        assert all(url.startswith("file:") and "/report.html" in url for url in requests)


def written(folder, points, evals=(), **run):
    points = [dict(row) for row in points]
    return write_reports(save(folder, points, evals, boots=schedule(points), **run))[1].as_uri()


@pytest.fixture
def open_report(tab, tmp_path):
    def opened(points, **run):
        tab.set_viewport_size({"width": WIDTHS["desktop"], "height": 900})
        tab.goto(written(tmp_path, points, **run))
        return tab

    return opened


def troubled_run():
    """An A/B with a shared server, a slow client, two failed boots, an eval, an axis and open loops."""
    points = [
        point(c, arm=arm, repeat=repeat, hardware=gpu, axes={"env.X": gpu[-1]})
        for gpu in ("gpu-a", "gpu-b")
        for arm in ("baseline", "a-rather-long-name-for-an-arm")
        for repeat in (0, 1)
        for c in (1, 16)
    ]
    shared = {"layout": LAYOUTS[5], "arms": ["baseline", "a-rather-long-name-for-an-arm"]}
    points.append(point(512, warnings=["The client could not keep up."], client_saturated=True, **shared))
    dead = {"layout": LAYOUTS[2], "status": "boot_failed", "error": "Out of memory"}
    points += [point(4, repeat=n, log=f"logs/repeat{n}.log", **dead) for n in (0, 1)]
    for rate in (0.5, 10, 0.25, 2):
        ids = dict.fromkeys(("row_id", "cell_id"), f"rate {rate}")
        points.append(point(request_rate=rate, p99_ttft_ms=332, completed=9, **ids) | {"concurrency": None})
    return points


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    return written(tmp_path_factory.mktemp("run"), troubled_run(), [gsm8k()], limits={"median_tpot_ms": 500})


@pytest.fixture(scope="module", params=WIDTHS)
def width(request):
    return WIDTHS[request.param]


@pytest.fixture
def page(tab, troubled, width):
    """The troubled run with no filter. A change of the address's fragment does not load it again."""
    tab.set_viewport_size({"width": width, "height": 900})
    tab.goto(f"{troubled}#")
    return tab


def column(page, title):
    place = page.locator("#points th").all_inner_texts().index(title) + 1
    return page.locator(f"#points td:nth-child({place})").all_text_contents()


def lines_of(page, heading):
    """What the filters leave of a section's tables."""
    section = page.locator("section:not([hidden])", has=page.get_by_role("heading", name=heading))
    return section.locator("details:not([hidden]) tbody tr:not([hidden])").all_text_contents()


def drawn(chart):
    chart.scroll_into_view_if_needed()
    chart.and_(chart.page.locator(":not([aria-busy])")).wait_for()
    return chart


def throughput_chart(page):
    return drawn(page.locator(".charted:has(h2:text-is('Throughput'))").locator(".chart:visible").first)


def drawn_charts(page):
    return list(map(drawn, page.locator(".chart:visible").all()))


def point_at(page, marker):
    """Plotly lays a cover over its markers, so the mouse goes by position."""
    marker.scroll_into_view_if_needed()
    box = marker.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.locator(".hovertext").first.wait_for()


def test_the_answer_comes_first_and_the_failures_next(page):
    assert "against baseline" in page.locator("header li").first.inner_text()
    assert page.locator("h2").all_text_contents()[:2] == ["Verdicts", "Failures and warnings"]


def test_a_filter_narrows_the_charts_and_every_table(page):
    assert lines_of(page, "Failures") and lines_of(page, "Accuracy")
    page.select_option("[name='GPU type']", "gpu-b")
    assert page.inner_text("#count") == "8 of 23 points"
    assert "gpu-b" in throughput_chart(page).text_content()
    for heading in ("Verdicts", "Within the limits", "Versions"):
        assert (lines := lines_of(page, heading)) and all("gpu-b" in line for line in lines)
    assert len(lines_of(page, "Speed")) == 2
    assert not lines_of(page, "Failures") and not lines_of(page, "Accuracy")
    assert all("gpu-b" in text for text in page.locator("details[data-points]:visible").all_inner_texts())


def test_a_link_and_back_both_restore_the_view(page):
    page.select_option("[name='Axis X']", "b")
    page.fill("#search", "c=16")
    page.select_option("[name=Arm]", "baseline")
    assert page.inner_text("#count") == "2 of 23 points"
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("[name=Arm]"), page.inner_text("#count")) == ("baseline", "2 of 23 points")
    page.go_back()
    assert page.eval_on_selector("[name=Arm]", "select => select.selectedIndex") == 0
    assert (page.input_value("#search"), page.inner_text("#count")) == ("c=16", "4 of 23 points")


def test_the_arm_filter_keeps_a_point_that_two_arms_share(page):
    for arm in ("baseline", "a-rather-long-name-for-an-arm"):
        page.select_option("[name=Arm]", arm)
        assert "c=512" in column(page, "Load")


def test_a_search_matches_whole_numbers(page):
    for words, loads in (("c=1", {"c=1"}), ("2 req/s", {"2 req/s"}), ("--moe-back c=16", {"c=16"})):
        page.fill("#search", words)
        assert set(column(page, "Load")) == loads


def test_request_rates_sort_as_numbers_and_a_thin_percentile_is_marked(page):
    page.fill("#search", "req/s")
    page.locator("#points").get_by_role("button", name="Load", exact=True).click()
    assert column(page, "Load") == ["10 req/s", "2 req/s", "0.5 req/s", "0.25 req/s"]
    assert set(column(page, "p99 TTFT, ms")) == {"332*"}


def test_each_failed_boot_is_listed_with_its_own_log(page):
    failures = [line for line in lines_of(page, "Failures") if "Out of memory" in line]
    assert [line.rpartition("logs/")[2] for line in failures] == ["repeat0.log", "repeat1.log"]


def test_a_point_that_is_not_valid_is_marked_and_a_click_on_it_opens_its_panel(page):
    chart = throughput_chart(page)
    assert "⚠ not valid" in chart.locator(".legendtext").all_text_contents()
    point_at(page, chart.locator(".scatterlayer .trace").last.locator(".point"))
    assert all(part in page.text_content(".hovertext") for part in ("c=512", "not valid"))
    page.mouse.down()
    page.mouse.up()
    problem, server, load, _ = page.locator("#detail pre").all_inner_texts()
    assert "keep up" in problem and server.startswith("env A=1 vllm") and load.endswith("concurrency=512")


def test_the_plots_keep_most_of_the_width(page):
    charts = page.locator(".chart")
    for chart in map(drawn, (charts.first, charts.nth(1), charts.last)):
        plot = chart.locator(".nsewdrag").bounding_box()
        assert (
            plot["width"] > 0.45 * chart.bounding_box()["width"]
            and min(plot["width"], 2 * plot["height"]) > 240
        )
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_keyboard_opens_a_point_and_copies_its_command(page):
    page.locator("#points th button").last.focus()
    for key in ("Tab", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()").startswith("env A=1 vllm serve")
    page.keyboard.press("Escape")
    assert page.is_hidden("#detail") and page.locator("#points tbody tr:first-child :focus").count() == 1


def test_the_dark_theme_reaches_the_charts(page):
    page.emulate_media(color_scheme="dark")
    try:
        throughput_chart(page).locator(".main-svg[style*='rgb(26, 32, 41)']").wait_for()
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 21, 28)"
    finally:
        page.emulate_media(color_scheme="light")


def test_a_history_draws_its_change_and_has_a_filter_of_runs(tab, tmp_path):
    save_nights(tmp_path / "runs", 30, lambda n: noisy_points(n, 0.1 * (n >= 20)))
    assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path)]) == 0
    tab.goto((tmp_path / "report.html").as_uri())
    assert drawn(tab.locator(".chart").first).locator(".legendtext").all_text_contents() == ["TP4 · c=4"]
    assert {"earlier runs", "TP4 · night-70"} < set(
        throughput_chart(tab).locator(".legendtext").all_text_contents()
    )
    tab.select_option("[name=Run]", "night-90")
    assert throughput_chart(tab).locator(".legendtext").all_text_contents() == [
        "Pareto frontier",
        "TP4 · night-90",
    ]
    assert len(lines_of(tab, "Runs")) == 1 and not lines_of(tab, "What changed")


def test_every_kind_of_point_is_drawn(open_report):
    kinds = [(kind, row) for kind, (rows, _) in KINDS_OF_RUN.items() for row in rows]
    ids = ("row_id", "cell_id", "series_id")
    page = open_report(row | dict.fromkeys(ids, f"{kind} {n}") for n, (kind, row) in enumerate(kinds))
    assert page.locator("#points tbody tr").count() == len(kinds)
    assert throughput_chart(page).locator(".point").count()
    assert "Nothing has been measured" in open_report([]).inner_text("header")


def test_every_chart_of_a_simulated_run_is_marked(open_report):
    extras = {"simulated": True, "acceptance_length": 2.5, "energy_per_output_token_j": 0.4}
    page = open_report(repeats([100, 101, 99], **extras) + repeats([110, 111, 110], arm="other", **extras))
    headings = ["Changes", "Throughput", "Latency", "Energy", "Acceptance length", "Timeline"]
    assert page.locator(".charted h2").all_inner_texts() == headings
    assert all("SIMULATED" in chart.text_content() for chart in drawn_charts(page))
    assert page.locator(".errorbar .xerror").count() == 1


def test_hostile_text_stays_text(open_report):
    columns = {"workload": HOSTILE, "node": HOSTILE, "warnings": [HOSTILE], "load_command": [HOSTILE]}
    page = open_report([point(**columns), point(arm=HOSTILE, **columns)], experiment=HOSTILE)
    assert all("<b>bold</b>" in chart.text_content() for chart in drawn_charts(page))
    point_at(page, throughput_chart(page).locator(".scatterlayer .point").last)
    page.locator("#points tbody tr").last.click()
    assert HOSTILE in page.text_content("#detail") and page.text_content("h1") == HOSTILE
    assert page.locator("img, b").count() == 0
    assert page.evaluate("window.hacked") is None


def test_many_points_can_be_sorted_and_are_shown_a_page_at_a_time(open_report):
    points = grid(range(1, 11))
    page = open_report(points)
    page.locator("#points").get_by_role("button", name="Output tok/s", exact=True).click()
    rows = page.locator("#points tbody tr")
    assert f"{max(row['output_throughput'] for row in points):,.0f}" in rows.first.inner_text()
    assert rows.count() == 50
    page.click("#more")
    assert rows.count() == 200
