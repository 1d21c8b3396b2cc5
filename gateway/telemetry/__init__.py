"""What the gateway reports: its log, metrics and the audit log."""
