"""Chromium, and the flags that keep it off the network."""

import shutil

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
OFF_THE_NETWORK = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
