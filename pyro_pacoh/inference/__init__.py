"""Methods that approximate the posterior of any Pyro model, and the one loop that runs them."""
