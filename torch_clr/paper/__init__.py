"""The stages of Conditional Linear Regression (Calderon et al., 2020), and the search that runs them in order."""
