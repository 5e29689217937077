import shutil

import pytest

from sweep.report.write import write_reports
from tests.report.runs import HOSTILE, KINDS_OF_RUN, grid, point, repeats, save, schedule

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_report(browser, tmp_path):
    """Any page that logs an error or asks for anything but itself fails its test."""
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    errors, requests = [], []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def opened(points, **run):
        points = [dict(row) for row in points]
        _, html = write_reports(save(tmp_path, points, boots=schedule(points), **run))
        page.goto(html.as_uri())
        return page

    yield opened
    page.close()
    assert errors == []
    assert requests == [(tmp_path / "report.html").as_uri()]


def drawn_charts(page):
    charts = page.locator(".chart:visible").all()
    for chart in charts:
        chart.scroll_into_view_if_needed()
        chart.locator(".point").first.wait_for(state="attached")
    return charts


def point_at(page, marker):
    """Plotly lays a cover over its markers, so the mouse goes by position."""
    marker.scroll_into_view_if_needed()
    box = marker.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.locator(".hovertext").first.wait_for()


@pytest.mark.parametrize("kind", KINDS_OF_RUN)
def test_every_kind_of_run_is_drawn(open_report, kind):
    points, _ = KINDS_OF_RUN[kind]
    page = open_report(points)
    assert page.locator("#points tbody tr").count() == len(points)
    assert (len(drawn_charts(page)) >= 3) == any(row["status"] == "ok" for row in points)


def test_every_chart_of_a_simulated_run_is_marked(open_report):
    extras = {"simulated": True, "acceptance_length": 2.5, "energy_per_output_token_j": 0.4}
    page = open_report(repeats([100, 101, 99], **extras) + repeats([110, 111, 110], arm="other", **extras))
    headings = ["Changes", "Throughput", "Latency", "Energy", "Acceptance length", "Timeline"]
    assert page.locator(".charted h2").all_inner_texts() == headings
    assert all("SIMULATED" in chart.text_content() for chart in drawn_charts(page))
    assert page.locator(".errorbar .xerror").count() == 1


def test_a_filter_narrows_the_charts_and_the_table(open_report):
    page = open_report(grid())
    page.select_option("[name='GPU type']", "gpu-b")
    page.select_option("[name=Server]", "TP8")
    assert page.inner_text("#count") == "10 of 120 points"
    assert page.locator("#points tbody tr").count() == 10
    first = drawn_charts(page)[0]
    assert "gpu-b" in first.text_content()
    assert first.locator(".legendtext").all_text_contents() == ["Pareto frontier", "TP8"]


def test_an_axis_is_a_column_and_a_filter_and_a_thin_percentile_is_marked(open_report):
    thin = {"p99_ttft_ms": 332, "thin_percentiles": ["p99_ttft_ms"]}
    ids = ("series_id", "cell_id", "row_id")
    page = open_report(point(axes={"env.X": n}, **dict.fromkeys(ids, n), **thin) for n in ("on", "off"))
    page.select_option("[name='Axis X']", "off")
    assert page.inner_text("#count") == "1 of 2 points"
    assert {"off", "332*"} <= set(page.locator("#points tbody td").all_inner_texts())
    assert drawn_charts(page)[0].locator(".legendtext").all_text_contents()[1:] == ["TP4 · X=off"]


def test_a_click_on_a_point_shows_its_commands(open_report):
    page = open_report([point(1), point(64)])
    point_at(page, drawn_charts(page)[0].locator(".scatterlayer .trace").last.locator(".point").last)
    page.mouse.down()
    page.mouse.up()
    server, load, _ = page.locator("#detail pre").all_inner_texts()
    assert server.startswith("env A=1 vllm serve") and load.endswith("concurrency=64")


def test_hostile_text_stays_text(open_report):
    columns = {"workload": HOSTILE, "node": HOSTILE, "warnings": [HOSTILE], "load_command": [HOSTILE]}
    page = open_report([point(**columns), point(arm=HOSTILE, **columns)], experiment=HOSTILE)
    assert all("<b>bold</b>" in chart.text_content() for chart in drawn_charts(page))
    point_at(page, page.locator(".chart").nth(1).locator(".scatterlayer .point").last)
    page.locator("#points tbody tr").last.click()
    assert HOSTILE in page.text_content("#detail") and page.text_content("h1") == HOSTILE
    assert page.locator("img, b").count() == 0
    assert page.evaluate("window.hacked") is None


def test_ten_thousand_points_can_be_sorted_and_filtered(open_report):
    points = grid(range(1, 418))
    page = open_report(points)
    page.locator(".chart .point").first.wait_for(state="attached")
    page.locator("#points").get_by_role("button", name="Output tok/s", exact=True).click()
    rows = page.locator("#points tbody tr")
    assert f"{max(row['output_throughput'] for row in points):,.0f}" in rows.first.inner_text()
    assert rows.count() == 200
    page.click("#more")
    assert rows.count() == 400
    page.fill("#search", "c=417 gpu-a")
    assert page.inner_text("#count") == "12 of 10,008 points"
