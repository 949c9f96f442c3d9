"""The search for equations that groups of rows share, such as some shops of a chain or some patients of a trial.

In shapes, B counts problems, G groups, and K or S equations. A group that follows an equation is its *member*.
"""
