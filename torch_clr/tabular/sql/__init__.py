"""A fitted model as SQL that agrees with Python on every row, or a refusal that says why it could not."""

from torch_clr.tabular.sql.query import Sql as Sql  # where the pickles of release 0.1 look for it
