"""A real `attntune dashboard`, and headless Chromium to look at it."""

import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
NO_CHROMIUM = "needs chromium on PATH (Debian: apt-get install chromium)"
_START_LIMIT_S = 60
# Streamlit has sent everything, and the browser has drawn every figure and table.
_DRAWN = """() => {
    const all = selector => [...document.querySelectorAll(selector)];
    return all('[data-test-script-state=notRunning]').length
        && !all('[data-stale=true], [data-testid=stSkeleton]').length
        && all('.js-plotly-plot .main-svg').length
        && all('[data-testid=stPlotlyChart]').every(chart => chart.querySelector('.main-svg'));
}"""
_FIGURES = """() => JSON.stringify(
    [...document.querySelectorAll('.js-plotly-plot')].map(plot => plot.data)
)"""


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def serving(results):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "attntune", "dashboard", "--port", str(port)]
    process = subprocess.Popen([*command, "--results", str(results)], stdout=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + _START_LIMIT_S
        while not _listens(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("The dashboard did not start.")
            time.sleep(0.02)
        yield Server(port, process)
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def chromium():
    # Parallel coordinates need WebGL, which SwiftShader provides without a GPU.
    flags = ["--disable-quic", "--disable-background-networking", "--enable-unsafe-swiftshader"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        try:
            yield browser
        finally:
            browser.close()


def wait_until_drawn(page):
    page.wait_for_function(_DRAWN)


def visit(page, url):
    page.goto(url, wait_until="commit")
    wait_until_drawn(page)


@contextmanager
def redrawing(page):
    """Waits, after the block, until the figures have other data and are drawn."""
    page.evaluate(f"window.figuresBefore = ({_FIGURES})()")
    yield
    page.wait_for_function(f"() => ({_FIGURES})() !== window.figuresBefore", polling=25)
    wait_until_drawn(page)


def offer(page, label, option):
    """Opens a list, and gives the option to click."""
    box = page.get_by_role("combobox", name=label).first
    box.click()
    box.fill(option)
    found = page.get_by_role("option", name=option).first
    found.wait_for()
    return found


def pick(page, label, option):
    found = offer(page, label, option)
    with redrawing(page):
        found.click()
    page.keyboard.press("Escape")
