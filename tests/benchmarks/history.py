"""Reads, reports and opens made-up histories of 122 points a run: python -m tests.benchmarks.history"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from playwright.sync_api import sync_playwright

import sweep
from tests.report.histories import save_nights
from tests.report.runs import grid, point

RUNS = (25, 100)
CURRENT = {"valid": True, "sweep_version": sweep.__version__}
# From the change of a filter to the frame that shows it, and then until the charts in sight are drawn too.
FILTER = """async ([name, index]) => {
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  const inSight = (chart) => !chart.hidden && chart.getBoundingClientRect().top < innerHeight;
  const select = document.querySelector(`[name='${name}']`), began = performance.now();
  select.selectedIndex = index;
  select.dispatchEvent(new Event("change"));
  await frame();
  const answered = performance.now() - began;
  while ([...document.querySelectorAll(".chart[aria-busy]")].some(inSight)) await frame();
  return [answered, performance.now() - began];
}"""


def points_of(night):
    points, random = [*grid(), point(512), point(1024)], np.random.default_rng(night)
    for row in points:
        slower = night >= 15 and row["tp"] == 8 and row["concurrency"] == 64
        factor = random.normal(0.9 if slower else 1, 0.01)
        row |= {
            name: row[name] * factor for name in row if name.startswith("output_throughput") and row[name]
        }
    return points


def seconds(action, *arguments, **options):
    began = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - began


def measure(folder, runs, browser):
    save_nights(folder / "runs", runs, lambda night: [row | CURRENT for row in points_of(night)])
    save_nights(folder / "older", runs, points_of)
    command = [sys.executable, "-m", "sweep", "report", folder / "runs", "--out", folder]
    figures = {
        "read, s": seconds(sweep.read_results, folder / "runs"),
        "read older, s": seconds(sweep.read_results, folder / "older"),
        "report, s": seconds(subprocess.run, command, check=True, stdout=subprocess.DEVNULL),
        "page, MB": (folder / "report.html").stat().st_size / 1e6,
    }
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    figures["open, s"] = seconds(page.goto, (folder / "report.html").as_uri())
    page.locator(".chart .scatterlayer path").first.wait_for(state="attached")
    figures["first chart, s"] = page.evaluate("performance.now() / 1000")
    changes = [(name, index) for name in ("Run", "GPU type", "Server") for index in (1, 2, 0)]
    answered, drawn = zip(*(page.evaluate(FILTER, change) for change in changes), strict=True)
    page.close()
    return figures | {
        "filter, ms": median(answered),
        "slowest, ms": max(answered),
        "with charts, ms": median(drawn),
    }


if __name__ == "__main__":
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as scratch:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        few, many = (measure(Path(scratch, str(runs)), runs, chromium) for runs in RUNS)
    print(f"{'':16}{RUNS[0]:>6} runs{RUNS[1]:>6} runs   ratio")
    for name in few:
        print(f"{name:16}{few[name]:11.2f}{many[name]:11.2f}{many[name] / few[name]:8.2f}")
