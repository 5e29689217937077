"""The page in Chromium. Opening one takes a while, so the tests of a width share a tab."""

import shutil

import pyarrow as pa
import pytest

from sweep.cli.main import main
from sweep.columns.schema import REQUESTS
from sweep.report.write import write_reports
from sweep.store.files import write_table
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
    assert set(column(page, "p99 TTFT, ms")) == {"332.0*"}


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


def test_a_search_or_a_sort_is_one_step_for_back_and_an_opened_point_leaves_none(page):
    page.type("#search", "c=16")
    page.locator("#points").get_by_role("button", name="Output tok/s", exact=True).click()
    for row, close in ((0, lambda: page.click("#close")), (1, page.go_back)):
        page.locator("#points tbody tr").nth(row).click()
        assert page.is_visible("#detail")
        close()
        page.wait_for_url(lambda url: "point=" not in url)
        assert page.is_hidden("#detail") and page.locator("#points th[aria-sort]").count() == 1
    page.go_back()
    assert (page.input_value("#search"), page.locator("#points th[aria-sort]").count()) == ("c=16", 0)
    page.go_back()
    assert page.inner_text("#count") == "23 of 23 points"


def test_a_tables_names_and_verdicts_stay_in_sight(page, width):
    page.set_viewport_size({"width": min(width, 760), "height": 900})
    verdicts = page.locator("section:has(h2:text-is('Verdicts')) table").first
    for table, titles in ((verdicts, ["Point", "Verdict"]), (page.locator("#points"), ["Server", "Load"])):
        table.scroll_into_view_if_needed()
        cells = [table.locator(f"td[data-title='{title}']").first for title in titles]
        for end in (0, 10_000) if table is verdicts or width < 600 else (10_000,):
            table.evaluate("(table, end) => table.parentElement.scrollLeft = end", end)
            for box in (cell.bounding_box() for cell in cells):
                assert box["x"] >= 0 and box["x"] + box["width"] <= page.viewport_size["width"]


def swipe_up(page, target):
    target.evaluate("target => target.scrollIntoView({block: 'center'})")
    box, session = target.bounding_box(), page.context.new_cdp_session(page)
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] - 10
    session.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    for step, kind in enumerate(["touchStart", *["touchMove"] * 4]):
        session.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - 25 * step}]}
        )
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    moved = box["y"] - target.bounding_box()["y"]
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    session.send("Emulation.setTouchEmulationEnabled", {"enabled": False})
    session.detach()
    return moved


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Servers whose names and flags contain each other's, a steady point with a slow start, and sessions."""
    folder, points = tmp_path_factory.mktemp("varied"), grid((1, 8), ["gpu-a"])
    for row in points:
        row["server_command"] = [*row["argv"], "--kv-cache-dtype", "fp8" if row["ep"] == 1 else "fp8_e4m3"]
    other = dict.fromkeys(("row_id", "point_id", "cell_id", "series_id", "recipe_id", "boot_id"), "drafts")
    points.append(point(8, speculative=True, output_throughput=2194.496, **other))
    window = {"measure": "steady", "window_start_s": 10, "window_s": 20, "p99_ttft_ms": 472}
    shares = {"bandwidth_share": 0.72, "arithmetic_share": 0.1, "bound_by": "bandwidth"}
    points.append(point(64, hardware="gpu-b", isl=512, **window, **shares))
    requests = [{"start_s": n, "ttft_ms": 5796 if n < 5 else 472, "e2el_ms": 900} for n in range(40)]
    path = folder / "requests" / f"{points[-1]['row_id']}.parquet"
    write_table(path, pa.Table.from_pylist(requests, REQUESTS))
    agentic = {"workload": "sessions", "sessions_played": 4, "ideal_cache_hit_rate": 0.9}
    points += [point(c, hardware="gpu-c", isl=256, **agentic) for c in (2, 4)]
    return written(folder, points)


@pytest.fixture
def varied_page(tab, varied):
    tab.set_viewport_size({"width": WIDTHS["desktop"], "height": 900})
    tab.goto(f"{varied}#")
    return tab


def test_a_flag_is_found_with_its_value_and_a_pasted_name_finds_its_point(varied_page):
    searches = {
        "--tensor-parallel-size 8": 12,
        "--tensor-parallel-size=8 c=1": 6,
        "--tensor-par 8 --block-size 128": 12,
        "tensor-parallel-size 8": 12,
        "--block-size 8": 0,
        "--block-size c=1": 12,
        "--kv-cache-dtype fp8": 8,
        "--kv-cache-dtype fp8_e": 16,
        """--speculative-config '{"method": "eagle3", "num_speculative_tokens": 3}' c=64""": 1,
        "gpu-a · TP4 · random 1024/1024 · c=8": 1,
        "gpu-a · TP4 · speculative · random 1024/1024 · c=8": 1,
        "⚠ TP4+EP4 · c=1": 2,
    }
    found = {}
    for words in searches:
        varied_page.fill("#search", words)
        found[words] = int(varied_page.inner_text("#count").split()[0])
    assert found == searches


def test_the_filter_of_loads_narrows_the_timeline_and_the_sessions(varied_page):
    page = varied_page
    assert page.locator("[name=Load] option").all_text_contents()[1:] == ["c=1", "c=2", "c=4", "c=8", "c=64"]
    assert len(lines_of(page, "Sessions")) == 2
    page.select_option("[name=Load]", "c=4")
    assert column(page, "Load") == ["c=4"] and len(lines_of(page, "Sessions")) == 1
    timeline = drawn(page.locator(".chart").last)
    assert timeline.locator(".ytick").all_text_contents() == ["gpu-c-0"]
    assert timeline.evaluate("chart => chart.data.find((bars) => bars.name === 'load').x.length") == 1


def test_a_figure_reads_the_same_in_every_table_and_chart(varied_page):
    page = varied_page
    page.fill("#search", "TP4 · speculative")
    assert column(page, "Output tok/s") == ["2,194"] and "2,194" in lines_of(page, "Speed")[0]
    point_at(page, throughput_chart(page).locator(".scatterlayer .trace").last.locator(".point"))
    assert f"Output tok/s/GPU: {column(page, 'Output tok/s/GPU')[0]}" in page.text_content(".hovertext")


def test_a_steady_points_panel_has_its_figures_and_plots_the_requests_of_its_window(varied_page):
    page = varied_page
    page.select_option("[name=Load]", "c=64")
    assert "Hardware limit" in throughput_chart(page).text_content()
    page.click("#points tbody tr")
    for title, text in {"p99 TTFT, ms": "472.0", "Bandwidth used": "72.0%", "Bound by": "bandwidth"}.items():
        assert page.inner_text(f"#detail dt:text-is('{title}') + dd") == text
    assert "steady window, which is shaded, from 10.0 s to 30.0 s" in page.inner_text("#detail")
    ttft = page.locator(".during").first
    ttft.locator(".shapelayer path").wait_for()
    assert ttft.evaluate("plot => plot.data[0].y") == [472] * 20


def test_on_a_phone_a_swipe_over_a_chart_scrolls(varied_page):
    page = varied_page
    page.set_viewport_size({"width": WIDTHS["phone"], "height": 500})
    page.select_option("[name=Load]", "c=64")
    assert swipe_up(page, throughput_chart(page).locator(".nsewdrag")) > 50
    page.click("#points tbody tr")
    assert swipe_up(page, page.locator(".during .nsewdrag").first) > 50


def test_a_link_opens_the_same_point_after_the_next_night(tab, tmp_path):
    def report_of(nights):
        save_nights(tmp_path / "runs", nights, lambda n: repeats([100 + n, 200 + n]))
        assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path)]) == 0

    report_of(2)
    tab.goto((tmp_path / "report.html").as_uri())
    tab.locator("#points tbody tr").last.click()
    before = tab.inner_text("#detail")
    assert "night-99" in before and "repeat 2" in before and set(column(tab, "Repeat")) == {"1", "2"}
    report_of(3)
    tab.reload()
    assert tab.inner_text("#detail") == before
    tab.goto(f"{tab.url.partition('#')[0]}#point=3")
    assert tab.is_hidden("#detail") and "is not in this report" in tab.inner_text("header")


def test_a_history_draws_its_change_and_has_a_filter_of_runs(tab, tmp_path):
    save_nights(tmp_path / "runs", 30, lambda n: noisy_points(n, 0.1 * (n >= 20)))
    assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path)]) == 0
    tab.set_viewport_size({"width": WIDTHS["desktop"], "height": 900})
    tab.goto((tmp_path / "report.html").as_uri())
    assert drawn(tab.locator(".chart").first).locator(".legendtext").all_text_contents() == ["TP4 · c=4"]
    assert tab.locator(".chart").first.locator(".xtick tspan[style*=bold]").all_text_contents() == [
        "night-79"
    ]
    tab.set_viewport_size({"width": WIDTHS["phone"], "height": 900})
    tab.wait_for_function("() => document.querySelector('.chart').querySelectorAll('.xtick').length === 1")
    assert tab.locator(".chart").first.locator(".xtick").text_content() == "night-79"
    tab.set_viewport_size({"width": WIDTHS["desktop"], "height": 900})
    name = tab.locator("section:has(h2:text-is('What changed')) td").nth(1).text_content()
    tab.fill("#search", name)
    assert (set(column(tab, "Load")), tab.inner_text("#count")) == ({"c=4"}, "30 of 150 points")
    tab.fill("#search", "")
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
