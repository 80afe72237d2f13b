"""Questions about a kernel, each answered in one place. Nothing here changes a kernel."""
