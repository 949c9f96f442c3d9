"""A fitted model as text, plots and an HTML page.

`summary.py` and `report.py` each list the sections that they show. `document.py` defines a section and writes it as
text, and `html_writer.py` writes it as a page.
"""
