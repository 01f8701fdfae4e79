"""Pages as a real browser lays them out."""

import html
import json
import re
import shutil
import subprocess

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
ATTACK = '"></title></svg></pre><script>alert(1)</script><img src=x onerror=alert(1)>' + "w" * 300


def measured(folder, frames, script):
    """What the script leaves as JSON in a page that has each file in a frame of some width."""
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    tags = "".join(f'<iframe width={width} src="{file}"></iframe>' for file, width in frames)
    (folder / "all.html").write_text(tags + script)
    flags = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"]
    flags += ["--disable-background-networking", f"--user-data-dir={folder / 'profile'}"]
    done = subprocess.run(
        [CHROMIUM, *flags, (folder / "all.html").as_uri()], capture_output=True, text=True
    )
    return json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout, re.S)[1]))
