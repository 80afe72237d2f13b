"""The `tile` dialect, and the translation between its IR and the nodes that passes work on."""
