"""Which changed edges carry a change in prediction."""
