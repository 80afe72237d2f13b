"""The call path: checking a call in Python once, and repeating it through generated code."""
