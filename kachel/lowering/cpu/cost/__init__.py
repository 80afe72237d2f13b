"""The CPU's cost model, and the searches that use it. Nothing here changes a kernel."""
