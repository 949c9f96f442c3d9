"""A fitted model as text, plots and an HTML page. `description.py` says what is shown, and two writers say how."""
