"""The zygote: a program on the gateway's host that forks boxes. It runs on the system's Python."""
