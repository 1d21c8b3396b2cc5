"""Confining processes on a Linux host: bubblewrap, seccomp, cgroups and memory."""
