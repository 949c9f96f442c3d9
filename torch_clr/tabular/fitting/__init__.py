"""From a table to a fitted model. Start at `fit_model.py`, which calls the other steps in order.

1. `training_table.py` codes the table as numbers, and merges its repeated rows.
2. `find_conditions.py` gives the conditions, from the searches or from the user's text.
3. `fit_equations.py` fits an equation under each condition, which gives a `RuleModel`.
4. `count_rules.py` measures that model on all rows, by the pass in `tally.py`, and describes it as a `Model`.
5. `used_labels.py` takes out the labels that the model does not use.
"""
