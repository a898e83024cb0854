"""Open pages in Chromium: from disk, and from a server with Jenkins' default content policy."""

import functools
import http.server
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading

import pytest

JENKINS_POLICY = "sandbox; default-src 'none'; img-src 'self'; style-src 'self';"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")

# Runs in a page that frames the pages under test, and prints what is wrong with their layout.
INSPECTOR = """<script>
onload = () => {
  const faults = [];
  for (const {contentDocument: page, src} of document.querySelectorAll("iframe")) {
    if (!page.styleSheets[0]?.cssRules.length) faults.push(`${src} has no style`);
    const root = page.documentElement;
    if (root.scrollWidth > root.clientWidth) faults.push(`${src} is wider than the window`);
    const middle = box => [(box.left + box.right) / 2, (box.top + box.bottom) / 2];
    const boxes = [...page.querySelectorAll("svg text")].map(t => t.getBoundingClientRect());
    for (const box of boxes) {
      const inside = ([x, y]) => box.left < x && x < box.right && box.top < y && y < box.bottom;
      if (boxes.map(middle).filter(inside).length !== 1) faults.push(`${src} has piled-up labels`);
      if (box.height < 9) faults.push(`${src} has tiny labels`);
    }
  }
  console.log(`faults=${JSON.stringify([...new Set(faults)])}=`);
};
</script>"""


class _Jenkins(http.server.SimpleHTTPRequestHandler):
    def end_headers(self):
        if self.path != "/frames.html":
            self.send_header("Content-Security-Policy", JENKINS_POLICY)
        super().end_headers()

    def log_message(self, *arguments):
        pass


def _console_of(url):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = """
            --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
            --disable-component-update --disable-sync --no-proxy-server --enable-logging=stderr
            --allow-file-access-from-files --dump-dom
        """
        command = [CHROMIUM, *flags.split(), f"--user-data-dir={profile}"]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        command += ["--no-sandbox"] * (os.geteuid() == 0)
        done = subprocess.run([*command, url], capture_output=True, check=True, timeout=120)
    return [line for line in done.stderr.decode().splitlines() if "CONSOLE" in line]


def assert_readable_offline_and_under_jenkins(directory, *pages):
    frames = "".join(f'<iframe src="{page}" width=1200 height=900></iframe>' for page in pages)
    (directory / "inspect.html").write_text(INSPECTOR + frames)
    [said] = _console_of((directory / "inspect.html").as_uri())
    assert json.loads(re.search("faults=(.*)=", said)[1]) == []

    # The last frame breaks the policy, which shows that the browser enforces it and says so.
    (directory / "control.html").write_text('<p style="color: red">')
    (directory / "frames.html").write_text(frames + '<iframe src="control.html"></iframe>')
    handler = functools.partial(_Jenkins, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            complaints = _console_of(f"http://127.0.0.1:{server.server_port}/frames.html")
        finally:
            server.shutdown()
    assert complaints and all("control.html" in line for line in complaints), complaints
