"""The steps of the algorithm, one `nn.Module` each."""
