"""The call path: a call is checked in Python once, and later ones like it are replayed."""
