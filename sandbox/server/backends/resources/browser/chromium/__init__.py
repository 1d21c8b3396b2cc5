"""Running Chromium: finding, confining and starting it, keeping spares, and noticing crashes."""
