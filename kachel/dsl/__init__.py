"""The language: grammar, checker and NumPy evaluator. Nothing here imports MLIR."""
