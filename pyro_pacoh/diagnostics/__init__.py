"""Reading a fit: scores, ArviZ, checks, plots and model selection."""
