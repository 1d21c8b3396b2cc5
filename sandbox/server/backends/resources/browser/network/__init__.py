"""What enters and leaves a session's browser: requests, workspace files and transfers."""
