"""A fitted model as text, plots and a page."""
