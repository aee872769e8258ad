"""How the library runs Pyro code: in isolation, in batches, and at chosen values."""
