"""The HTML report in real Chromium, driven through its debugging pipe. Needs no root."""

import json
import os
import select
import shutil
import signal
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.reports.html import render_html
from tests.reports.samples import report, report_saying

FLAGS = "--headless --disable-gpu --disable-quic --no-first-run"
FLAGS += " --disable-background-networking --disable-component-update --disable-sync"
DEADLINE = 120


class Browser:
    def __init__(self, process):
        self.process, self.unread, self.events, self.session = process, b"", [], {}
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = {"sessionId": self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]}
        self.call("Page.enable")

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], DEADLINE)[0], "Chromium does not answer"
            more = os.read(self.process.stdout.fileno(), 1 << 20)
            assert more, "Chromium has exited"
            self.unread += more
        message, _, self.unread = self.unread.partition(b"\0")
        parsed = json.loads(message)
        self.events.append(parsed.get("method"))
        return parsed

    def call(self, method, **params):
        self.process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params, **self.session}).encode() + b"\0"
        )
        self.process.stdin.flush()
        while "id" not in (message := self.receive()):
            pass
        return message["result"]

    def open(self, url, width=1100, scheme="light"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.call("Page.navigate", url=url)
        while "Page.loadEventFired" not in self.events or self.value("location.href") != url:
            self.receive()

    def value(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"]["value"]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("Chromium is not on the PATH")
    flags = [*FLAGS.split(), f"--user-data-dir={tmp_path_factory.mktemp('profile')}", "--remote-debugging-pipe"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield Browser(process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def site():
    """Serves `site.page` at every path, and records the paths asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/favicon.ico":  # The browser's own request, not the page's.
                server.asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(server.page.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}/report"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


HOSTILE = '</title></code>"><script>window.ran = 1</script><img src="/image"><link rel="stylesheet" href="/style">'


def test_hostile_output_stays_text_and_nothing_is_fetched(browser, site):
    site.page = render_html(report_saying(HOSTILE))
    browser.open(site.url)
    assert HOSTILE in browser.value("document.body.innerText")
    assert browser.value("document.querySelectorAll('script, img, link').length") == 0
    assert site.asked == ["/report"]


@pytest.mark.parametrize("policy", [True, False])
def test_the_policy_alone_would_stop_what_escaping_missed(browser, site, policy):
    page = render_html(report()).replace("<main>", "<main>" + HOSTILE)
    site.page = page if policy else page.replace("Content-Security-Policy", "Nothing")
    browser.open(site.url)
    assert browser.value("'ran' in window") is not policy
    assert sorted(set(site.asked)) == (["/report"] if policy else ["/image", "/report", "/style"])


@pytest.mark.parametrize(("width", "scheme"), [(1100, "light"), (390, "dark")])
def test_the_page_fits_with_its_timeline_to_scale_and_its_exchanges_folded(browser, site, width, scheme):
    site.page = render_html(report())
    browser.open(site.url, width, scheme)
    assert browser.value("document.documentElement.scrollWidth") <= width
    red = int(browser.value("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"))
    assert (red > 128) == (scheme == "light")
    shares = browser.value(
        "[...document.querySelectorAll('svg.phase')]"
        ".map(bar => bar.querySelector('rect').getBBox().width / bar.clientWidth)"
    )
    assert shares == pytest.approx([seconds / 687 for seconds in (6, 22, 640, 19)], abs=0.01)
    assert "Two and three" not in browser.value("document.body.innerText")
    assert "Two and three" in browser.value("document.querySelector('summary').click(), document.body.innerText")
