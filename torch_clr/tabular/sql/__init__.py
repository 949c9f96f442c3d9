"""A fitted model as SQL that agrees with Python on every row, or a refusal that says why it could not."""
