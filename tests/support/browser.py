"""A real `attntune dashboard`, and headless Chromium to look at it."""

import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection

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
_FIGURES = "[...document.querySelectorAll('.js-plotly-plot')].map(plot => plot.data)"


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def serving(results, port=0):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", port))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "attntune", "dashboard", "--port", str(port)]
    process = subprocess.Popen([*command, "--results", str(results)], stdout=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + _START_LIMIT_S
        while not _answers(port):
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


def _answers(port):
    with closing(HTTPConnection("127.0.0.1", port, timeout=_START_LIMIT_S)) as connection:
        try:
            connection.request("GET", "/_stcore/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


@contextmanager
def chromium():
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        try:
            yield browser
        finally:
            browser.close()


def wait_until_drawn(page):
    page.wait_for_function(_DRAWN, polling=20)


def visit(page, url):
    page.goto(url, wait_until="commit")
    wait_until_drawn(page)


@contextmanager
def redrawing(page):
    """Waits, after the block, until the figures have new data and are drawn."""
    page.evaluate(f"() => {{ window.before = {_FIGURES} }}")
    yield
    changed = f"() => {_FIGURES}.some(data => !window.before.includes(data))"
    page.wait_for_function(changed, polling=20)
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
