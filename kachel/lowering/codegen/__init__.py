"""From the `linalg` stage to the `vector` stage: unroll, then run one variable along lanes."""
