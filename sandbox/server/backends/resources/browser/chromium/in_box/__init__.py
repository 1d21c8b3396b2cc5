"""The program that starts Chromium inside its jail."""
